image:
  # No image is published. This is the name that docs/install.md builds; point it at your registry.
  repository: nodemark
  # Empty means the chart's appVersion.
  tag: ""
  # A digest such as sha256:..., which overrides the tag.
  digest: ""
  pullPolicy: IfNotPresent
# As in a pod: [{name: my-registry}].
imagePullSecrets: []
# Labels for every object and pod, except the CRDs.
commonLabels: {}

# How many Nodes are updated at once, from 1 to 1000.
parallelism: 10
# The limit on writes per second to the API server; 0 means no limit.
maxQps: 200
# The brake: how many nodes a change may reach in 10 minutes before the rest are held. Empty counts
# only changes that would evict pods, and allows 10% of the nodes that have the key. A count of nodes,
# or a share such as "10%", counts every removal too. "100%" turns the brake off.
maxRemovals: ""
# The key of a taint that new nodes have, and that the master removes when they are ready for pods.
startupTaint: ""
# Run beside NFD and NVIDIA's plugin, with no permission to change a Node, and show what would differ.
shadow: false
# Like NFD's -instance: a prefix for the annotations that record what nodemark owns. An upgrade that
# changes it is refused, since what the old name owned would stay on the Nodes forever.
instance: ""
# An admission policy that keeps a node from editing those annotations. Not installed in shadow
# mode.
protectOwnership: true
# An admission policy that refuses to delete the CRDs, and with them every rule. Not installed in
# shadow mode.
protectCrds: true
# The role nodemark-viewer-login, which can only read, and an admission policy that limits its
# port-forwards to the masters.
viewerRole: true

# text or json.
logFormat: text
logLevel: info

master:
  # What config/master.yaml describes; NFD's master.config goes here unchanged. An edit restarts no pod.
  config: {}
  replicas: 2
  # A Secret with tls.crt, tls.key and ca.crt, in place of the master's own certificates.
  tlsSecret: ""
  # The leader takes about 20Mi and 60Ki for each node, or 70Ki when all workers reconnect. So this
  # request is for 5,000 nodes, and the limit has room for 15,000 and for heavy rules. A node that
  # shares no feature set adds 50Ki to 150Ki. See docs/performance.md.
  resources:
    requests: {cpu: 100m, memory: 384Mi}
    limits: {memory: 2Gi}
  priorityClassName: system-cluster-critical
  nodeSelector: {kubernetes.io/os: linux}
  affinity: {}
  # Lets a master run, and remove a taint that a rule has set on every node. A master may then also
  # be placed on a dedicated or cordoned node; nodeSelector and affinity still apply.
  tolerateAllTaints: true
  # These apply first. Without tolerateAllTaints, only these and the startup taint are tolerated.
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
  podLabels: {}
  podAnnotations: {}
  extraArgs: []
  # Variables, as NAME: value.
  env: {}
  # Further variables, as in a container, so with valueFrom too.
  extraEnvs: []
  # On the hosts' network, each replica needs a node of its own.
  hostNetwork: false
  # Empty means ClusterFirst, and ClusterFirstWithHostNet with hostNetwork.
  dnsPolicy: ""
  dnsConfig: {}
  # The port for probes and metrics. Null means 8080, and 18081 with hostNetwork.
  port: null
  # The port for workers and admins. Null means 8443, and 18443 with hostNetwork.
  grpcPort: null
  # As a Deployment's strategy. By default a new master starts before an old one stops; with
  # hostNetwork, after.
  updateStrategy: {}
  revisionHistoryLimit: null
  deploymentAnnotations: {}
  serviceAccount:
    annotations: {}
  # Timings and thresholds, such as {failureThreshold: 10}. Those that you leave out keep their defaults.
  startupProbe: {}
  livenessProbe: {}
  readinessProbe: {}
  podSecurityContext: {}
  # Each field that you set replaces the chart's, and the others stay.
  securityContext: {}
  # With false, the pod has a user namespace of its own.
  hostUsers: null
  initContainers: []
  extraVolumes: []
  extraVolumeMounts: []

worker:
  # What config/worker.yaml describes; NFD's worker.config goes here unchanged. An edit restarts no pod.
  config: {}
  # The names of ConfigMaps in this namespace whose keys are files of custom rules, as in NFD's
  # custom.d. An edit restarts no pod. A new worker does not start while one of them is missing.
  customConfigMaps: []
  # Any of nvidia, volumes and fpga. With nvidia the pod is privileged; a cluster without GPUs wants [].
  plugins: [nvidia]
  # The kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # For a canary, select one pool and then widen.
  nodeSelector: {kubernetes.io/os: linux}
  # Virtual nodes run no DaemonSet, and would each count as a missing worker.
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
              - {key: type, operator: NotIn, values: [virtual-kubelet]}
  # Tolerate every taint, since a rule may set one that would evict the worker whose report could
  # remove it.
  tolerations:
    - operator: Exists
  # How many workers are replaced at once. Their nodes keep their labels, but offer no device
  # meanwhile.
  maxUnavailable: 10%
  # As in a DaemonSet, such as {type: OnDelete}. There is no maxSurge: a node has one worker at a time.
  updateStrategy: {}
  # A worker takes about 20Mi. The rest is for NVML, whose needs depend on the driver and the GPUs.
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 512Mi}
  priorityClassName: system-node-critical
  # Where SELinux is enforced, a worker that is not privileged needs {type: spc_t}.
  seLinuxOptions: {}
  podLabels: {}
  podAnnotations: {}
  extraArgs: []
  env: {}
  # The port for probes and metrics. Null means 8080, and 18080 with hostNetwork.
  port: null
  # The rest are as the master's. The first four also apply to the NVML helper's and the MPS pod.
  hostNetwork: false
  dnsPolicy: ""
  dnsConfig: {}
  podSecurityContext: {}
  securityContext: {}
  extraEnvs: []
  revisionHistoryLimit: null
  daemonsetAnnotations: {}
  serviceAccount:
    annotations: {}
  startupProbe: {}
  livenessProbe: {}
  readinessProbe: {}
  initContainers: []
  extraVolumes: []
  extraVolumeMounts: []

nvidia:
  # What config/nvidia.yaml describes. An edit restarts no pod.
  config: {version: v1}
  # Further configs by name, for the Node label nvidia.com/device-plugin.config. The one above is `default`.
  namedConfigs: {}
  # A ConfigMap of named configs that you manage yourself, in place of config and namedConfigs.
  existingConfigMap: ""
  # The named config for a Node without that label, if not `default`. With gpuOperator and
  # existingConfigMap, such a Node otherwise gets whole GPUs.
  defaultConfig: ""
  # NVIDIA's variables, such as MIG_STRATEGY, for the worker and the MPS pod alike.
  env: {}

  # Lets workers hand out GPUs through DRA, on the nodes whose config has flags.dra. See docs/dra.md.
  dra:
    enabled: false
    # The classes gpu.nvidia.com and mig.nvidia.com. Turn this off while NVIDIA's chart provides them.
    deviceClasses: true

  # For clusters with NVIDIA's GPU Operator; see values-gpu-operator.yaml. NVML then runs in its own
  # DaemonSet.
  gpuOperator:
    enabled: false
    # The Node label by which the operator evicts NVML's clients. Before its v26.7.0, use
    # nvidia.com/gpu.deploy.dcgm-exporter.
    clientLabel: nvidia.com/gpu.deploy.client
    resources:
      requests: {cpu: 10m, memory: 32Mi}
      limits: {memory: 512Mi}

  # The daemons for sharing.mps, on the nodes whose config has it.
  mps:
    enabled: false
    # The folder on the host for the daemons and their clients.
    root: /run/nvidia/mps
    # The runtime must inject NVML, nvidia-smi and the MPS programs. Empty means the default
    # runtime.
    runtimeClassName: nvidia
    # There is no limit, since the MPS servers for the node's pods run in this container.
    resources:
      requests: {cpu: 10m, memory: 64Mi}

# Intel's FPGAs. The device plugin runs with fpga in worker.plugins.
fpga:
  # af, region or regiondevel. The Node annotation fpga.intel.com/device-plugin-mode overrides it.
  mode: af
  # Lets pods ask for FPGAs by the names of AcceleratorFunctions and FpgaRegions.
  webhook:
    enabled: false
    # What happens to a pod with an FPGA while no master answers. With Ignore, it is admitted
    # unchecked.
    failurePolicy: Fail
    # Null means 9443, and 19443 with master.hostNetwork.
    port: null

# A NodeResourceTopology for each node.
topology:
  enabled: false
  # What config/topology.yaml describes.
  config: {}
  # Empty means config.yaml in the kubelet's folder. With file:///PATH, the host's file of that path
  # is read. With https://$(NODE_IP):10250/configz, workers are allowed to read nodes/configz.
  kubeletConfigUri: ""

# Lets only workers reach the master's gRPC port, and lets masters and workers reach only what they
# need, also in a namespace that denies all traffic by default.
networkPolicy:
  enabled: false
  # Who may read metrics, as the `from` of a NetworkPolicy. Empty means anyone.
  metricsFrom: []
  # The API server's ports, as `kubectl get endpointslice kubernetes -n default` shows them. Empty
  # means 443, 6443, 8443 and 16443.
  apiServerPorts: []
  # The API server's addresses, as the `to` of a NetworkPolicy. Empty means any.
  apiServerTo: []
  # The nodes' addresses, in the same form, for pods with hostNetwork and for the kubelet's configz.
  # Empty means any.
  nodes: []
  # Further egress rules for masters and workers, such as for a proxy or an init container.
  extraEgress: []

# Gives the master's Lease, `pause` and logins priority at a busy API server.
flowSchema:
  enabled: false

# These two need the Prometheus Operator. `labels` are those that your Prometheus selects by.
podMonitor:
  enabled: false
  interval: 60s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
  # Each alert's annotation runbook_url, in which {alert} stands for the alert's name.
  runbookUrl: ""
  # Labels for every alert.
  alertLabels: {}
  # Changes to single alerts, by name: enabled, threshold, for, labels and annotations. See
  # docs/alerts.md.
  alerts: {}

# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

# A SecurityContextConstraints for the pods that need the host; see values-openshift.yaml.
openshift: false

# After `helm uninstall`, remove all that nodemark owns from every Node. DaemonSets that select on
# those labels lose their pods.
pruneOnUninstall: false
