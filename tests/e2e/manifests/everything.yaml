# Values that turn on every feature that can be on at the same time.
image: {repository: "example.com:5000/nodemark", tag: v1}
imagePullSecrets: [{name: registry}]
parallelism: 1000
maxQps: 1000000
maxRemovals: 10%
startupTaint: example.com/starting
instance: blue
logFormat: json
master:
  config: {enableTaints: true}
  tlsSecret: own-tls
  tolerations: [{key: example.com/own, operator: Exists}]
  affinity:
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 7
          podAffinityTerm: {topologyKey: example.com/rack, labelSelector: {matchLabels: {team: a}}}
  podLabels: {team: a}
  podAnnotations: {example.com/note: "a: b"}
  extraArgs: [--disable-auto-prefix]
  env: {NODEMARK_NO_PUBLISH: false}
worker:
  plugins: [nvidia, volumes, fpga]
  kubeletDir: /var/lib/k0s/kubelet
  nodeSelector: {pool: canary}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: pool, operator: Exists}]
  maxUnavailable: 3
nvidia:
  namedConfigs:
    mig: {version: v1, flags: {migStrategy: mixed}}
    text: |
      version: v1
  defaultConfig: mig
  env: {DP_DISABLE_HEALTHCHECKS: 109}
  mps: {enabled: true}
fpga: {mode: region, webhook: {enabled: true, failurePolicy: Ignore}}
topology: {enabled: true, kubeletConfigUri: "https://$(NODE_IP):10250/configz"}
networkPolicy:
  enabled: true
  metricsFrom: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
podMonitor: {enabled: true, labels: {release: prometheus}}
prometheusRule: {enabled: true, labels: {release: prometheus}}
dashboard: {enabled: true}
pruneOnUninstall: true
