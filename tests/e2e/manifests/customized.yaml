# Values that change how the pods run. They go on top of everything.yaml.
commonLabels: {team: platform, cost-center: "42", app.kubernetes.io/name: other}
master:
  hostNetwork: true
  grpcPort: 7443
  dnsPolicy: Default
  dnsConfig: {options: [{name: ndots, value: "1"}]}
  revisionHistoryLimit: 0
  deploymentAnnotations: {example.com/of: deployment}
  serviceAccount: {annotations: {example.com/of: master}}
  # NFD's values have nulls like this one.
  livenessProbe: {failureThreshold: 9, periodSeconds: null}
  podSecurityContext: {fsGroup: 1000680000}
  securityContext: {runAsUser: 1000680000, readOnlyRootFilesystem: false}
  extraEnvs: [{name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}]
  initContainers: [{name: first, image: busybox}]
  extraVolumes: [{name: own, emptyDir: {}}]
  extraVolumeMounts: [{name: own, mountPath: /own}]
worker:
  hostNetwork: true
  customConfigMaps: [team-a, team.b]
  updateStrategy: {type: OnDelete}
  daemonsetAnnotations: {example.com/of: daemonset}
  serviceAccount: {annotations: {example.com/of: worker}}
  readinessProbe: {initialDelaySeconds: 3}
  securityContext: {seLinuxOptions: {type: own_t}}
  extraEnvs: [{name: SECRET, valueFrom: {secretKeyRef: {name: own, key: a}}}]
  initContainers: [{name: first, image: busybox, securityContext: {capabilities: {add: [NET_ADMIN]}}}]
  extraVolumes: [{name: own, nfs: {server: example.com, path: /}}]
  extraVolumeMounts: [{name: own, mountPath: /etc/kubernetes/node-feature-discovery/custom.d}]
networkPolicy:
  apiServerPorts: [2040]
  apiServerTo: [{ipBlock: {cidr: 192.0.2.1/32}}]
  nodes: [{ipBlock: {cidr: 198.51.100.0/24}}]
  extraEgress: [{ports: [{port: 3128, protocol: TCP}]}]
flowSchema: {enabled: true}
