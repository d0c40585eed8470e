# The master's config, with every key at its default. NFD's nfd-master.conf loads unchanged.
#
# Pass it with --config. The master reloads this file when it changes, and a flag overrides it.
# After a bad edit, the last good config stays in force. An edit is also bad if it adds an unknown
# key or empties the file: write {} to get the defaults.

# When true, the master writes no Node.
noPublish: false

# Let rules set taints. When this is off, the taints that nodemark owns are removed.
enableTaints: false

# How many Nodes are updated at once, 1 to 1000. The flag is --parallelism.
nfdApiParallelism: 10

# Label namespaces to deny: exact names, or "*suffix". kubernetes.io and its subdomains are always
# denied, except feature.node.kubernetes.io, profile.node.kubernetes.io and their subdomains.
denyLabelNs: []

# Label namespaces to allow even if they would otherwise be denied. Exact names only.
extraLabelNs: []

# Publish only labels whose name, without its namespace, matches this regular expression.
# labelWhiteList: "^(pci|kernel)-"

# The brake. When unset, a change that would evict pods may reach 10% of the nodes that have its key
# within 10 minutes, and is held on the others. When set to a count or a percentage of those nodes,
# it also limits every removal of a label or a resource. 100% turns the brake off.
# maxRemovals: 10%

# The key of a taint to remove from a node once it has its labels and its GPUs are allocatable.
# startupTaint: example.com/starting

# A label selector, as kubectl takes it. The startup taint stays until the node's labels match it.
startupSelector: ""

# The Node condition for GPUs, and its status while there is a fault. EKS's node repair, for one,
# acts on AcceleratedHardwareReady=False.
gpuCondition: GPUUnhealthy=True

restrictions:
  # Publish none of this kind, and remove those that nodemark owns.
  disableLabels: false
  disableAnnotations: false
  disableExtendedResources: false

  # Take features from third parties' NodeFeatures, but not their spec.labels.
  denyNodeFeatureLabels: false

  # When false, a key that someone else has set keeps its value. Keys that nodemark owns are still
  # updated.
  allowOverwrite: true

  # Ignore NodeFeatures in namespaces that this does not select.
  # nodeFeatureNamespaceSelector:
  #   matchLabels:
  #     example.com/trusted: "true"

# NFD's resyncPeriod, informerPageSize, leaderElection and klog are accepted and have no effect.
