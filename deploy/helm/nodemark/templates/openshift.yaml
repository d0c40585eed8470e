{{- if .Values.openshift -}}
{{- $gpus := not (empty (include "nodemark.gpus" .)) -}}
# This is for the DaemonSets' pods. The master needs no SecurityContextConstraints of its own.
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: nodemark-worker
  labels:
    {{- include "nodemark.labels" "worker" | nindent 4 }}
users:
  - system:serviceaccount:{{ .Release.Namespace }}:nodemark-worker
allowPrivilegedContainer: {{ $gpus }}
allowPrivilegeEscalation: {{ $gpus }}
allowHostDirVolumePlugin: true
allowHostPID: {{ .Values.nvidia.mps.enabled }}
allowHostIPC: false
allowHostNetwork: false
allowHostPorts: false
allowedCapabilities: []
defaultAddCapabilities: []
requiredDropCapabilities: []
priority: 0
readOnlyRootFilesystem: false
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
seccompProfiles: ["*"]
volumes: [configMap, downwardAPI, hostPath, projected, secret]
{{- end }}
