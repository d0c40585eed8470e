{{- /* A binding's body, which lets an account's pods use the host's network. Takes a list: the context, the account. */}}
{{- define "nodemark.hostNetworkBinding" -}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:openshift:scc:hostnetwork-v2"}
subjects:
  - {kind: ServiceAccount, name: {{ index . 1 }}, namespace: {{ (index . 0).Release.Namespace | quote }}}
{{- end -}}
{{- if .Values.openshift -}}
{{- $worker := .Values.worker -}}
{{- $contexts := list (include "nodemark.workerSecurityContext" . | fromYaml) -}}
{{- range $worker.initContainers }}{{ $contexts = append $contexts (.securityContext | default dict) }}{{ end -}}
{{- $privileged := not (empty (include "nodemark.gpus" .)) -}}
{{- $escalates := $privileged -}}
{{- $capabilities := list -}}
{{- range $contexts -}}
{{- if .privileged }}{{ $privileged = true }}{{ end -}}
{{- if or .privileged .allowPrivilegeEscalation }}{{ $escalates = true }}{{ end -}}
{{- $capabilities = concat $capabilities ((.capabilities).add | default list) -}}
{{- end -}}
{{- $volumes := list "configMap" "downwardAPI" "emptyDir" "hostPath" "projected" "secret" -}}
{{- range $worker.extraVolumes }}{{ $volumes = concat $volumes (keys (omit . "name")) }}{{ end -}}
# This is for the DaemonSets' pods. The master needs no SecurityContextConstraints of its own.
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
{{ include "nodemark.clusterMetadata" (list . "nodemark-worker" "worker") }}
users:
  - system:serviceaccount:{{ .Release.Namespace }}:nodemark-worker
allowPrivilegedContainer: {{ $privileged }}
allowPrivilegeEscalation: {{ $escalates }}
allowHostDirVolumePlugin: true
allowHostPID: {{ .Values.nvidia.mps.enabled }}
allowHostIPC: false
allowHostNetwork: {{ not (empty $worker.hostNetwork) }}
allowHostPorts: {{ not (empty $worker.hostNetwork) }}
allowedCapabilities: {{ uniq $capabilities | toJson }}
defaultAddCapabilities: []
requiredDropCapabilities: []
priority: 0
readOnlyRootFilesystem: false
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
seccompProfiles: ["*"]
volumes: {{ uniq $volumes | toJson }}
{{- if .Values.master.hostNetwork }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "nodemark.metadata" (list . "nodemark-master-host-network" "master") }}
{{ include "nodemark.hostNetworkBinding" (list . "nodemark-master") }}
{{- end }}
{{- end }}
