# The master's config, with every key at its default. NFD's nfd-master.conf loads unchanged.
# Give it with --config. It is read again when it changes; a flag beats it. After a bad edit the last
# good config stays. An edit is bad too if it brings in an unknown key, or empties the file: write {}
# to get the defaults.

# Write no Node.
noPublish: false

# Let rules set taints. When this is off, the taints that nodemark owns are removed.
enableTaints: false

# How many Nodes are updated at once, 1 to 1000. The flag is --parallelism.
nfdApiParallelism: 10

# Label namespaces to deny: exact names, or "*suffix". kubernetes.io and its subdomains are always
# denied, but for feature.node.kubernetes.io, profile.node.kubernetes.io and theirs.
denyLabelNs: []

# Label namespaces to allow whatever denies them. Exact names only.
extraLabelNs: []

# Publish only labels whose name, less its namespace, matches this regular expression.
# labelWhiteList: "^(pci|kernel)-"

# The brake. Unset, a change that would evict pods reaches 10% of the nodes that have its key in 10 minutes,
# and is held on the others. Set to a count or a share of those nodes, it limits every removal of a label
# or a resource as well. 100% turns the brake off.
# maxRemovals: 10%

# The key of a taint to remove from a node once it has its labels, and its GPUs are allocatable.
# startupTaint: example.com/starting

restrictions:
  # Publish nothing of a kind, and remove what nodemark owns of it.
  disableLabels: false
  disableAnnotations: false
  disableExtendedResources: false

  # Take features from third parties' NodeFeatures, but not their spec.labels.
  denyNodeFeatureLabels: false

  # When false, a key that someone else has set keeps its value. nodemark's own still follow.
  allowOverwrite: true

  # Ignore NodeFeatures in namespaces that this does not select.
  # nodeFeatureNamespaceSelector:
  #   matchLabels:
  #     example.com/trusted: "true"

# NFD's resyncPeriod, informerPageSize, leaderElection and klog are accepted and have no effect.
