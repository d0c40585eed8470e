{{/* A pod template's metadata. Takes a list: the context, the component, its values. */}}
{{- define "nodemark.podMetadata" -}}
metadata:
  labels:
    {{- include "nodemark.labels" (list (index . 0) (index . 1) (index . 2).podLabels) | nindent 4 }}
  {{- include "nodemark.fields" (dict "annotations" (index . 2).podAnnotations) | indent 2 }}
{{- end }}

{{/* The fields that every pod's spec has. Takes a list: the context, the master's or the worker's values. */}}
{{- define "nodemark.pod" -}}
{{- $values := index . 1 -}}
# Flags read NODEMARK_* variables, and service links would set NODEMARK_MASTER_PORT and the like.
enableServiceLinks: false
{{- include "nodemark.fields" (pick (index . 0).Values "imagePullSecrets") }}
{{- include "nodemark.fields" (pick $values "hostNetwork" "dnsConfig") }}
{{- /* On a host's network, Kubernetes' default policy would not resolve the master's Service. */}}
{{- $dns := $values.dnsPolicy | default (and $values.hostNetwork "ClusterFirstWithHostNet") }}
{{- include "nodemark.fields" (dict "dnsPolicy" $dns "securityContext" $values.podSecurityContext) }}
{{- if kindIs "bool" $values.hostUsers }}
hostUsers: {{ $values.hostUsers }}
{{- end }}
{{- end }}

{{/* Takes a component's values. */}}
{{- define "nodemark.revisionHistoryLimit" -}}
{{- if not (kindIs "invalid" .revisionHistoryLimit) }}
revisionHistoryLimit: {{ int .revisionHistoryLimit }}
{{- end }}
{{- end }}

{{/* Takes a list: the chart's `rollingUpdate` as a map, and the user's strategy. */}}
{{- define "nodemark.updateStrategy" -}}
{{- $strategy := index . 1 | default dict }}
{{- $type := $strategy.type | default "RollingUpdate" -}}
type: {{ $type }}
{{- if eq $type "RollingUpdate" }}
rollingUpdate:
  {{- include "nodemark.override" (list (toYaml (index . 0)) $strategy.rollingUpdate) | nindent 2 }}
{{- end }}
{{- end }}

{{- define "nodemark.workerUpdateStrategy" -}}
{{- include "nodemark.updateStrategy" (list (pick .Values.worker "maxUnavailable") .Values.worker.updateStrategy) }}
{{- end }}

{{/* The fields that every container has. It ends inside `env`, so the caller can add variables. */}}
{{- define "nodemark.container" -}}
{{- with .Values.image -}}
{{- $version := printf ":%s" (.tag | default $.Chart.AppVersion) -}}
image: {{ print .repository (ternary $version (print "@" .digest) (empty .digest)) | quote }}
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
terminationMessagePolicy: FallbackToLogsOnError
env:
  - {name: NODEMARK_LOG_FORMAT, value: {{ .Values.logFormat }}}
  - {name: NODEMARK_LOG_LEVEL, value: {{ .Values.logLevel }}}
{{- end }}

{{/* Takes a map of variables. Helm holds numbers as floats, which toJson writes in full. */}}
{{- define "nodemark.env" -}}
{{- range $name, $value := . }}
- {name: {{ quote $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
{{- end }}
{{- end }}

{{- define "nodemark.unprivileged" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
readOnlyRootFilesystem: true
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* No UID is set, so that a platform can choose one. The image's default is 65532. */}}
{{- define "nodemark.masterSecurityContext" -}}
{{- $defaults := print "runAsNonRoot: true\n" (include "nodemark.unprivileged" .) }}
{{- include "nodemark.override" (list $defaults .Values.master.securityContext) }}
{{- end }}

{{/*
The kubelet's folder and the state folder belong to root. NVML opens the GPUs' devices and shows MIG
only to a privileged container, and sysfs shows a vGPU only to CAP_SYS_ADMIN.
*/}}
{{- define "nodemark.workerSecurityContext" -}}
{{- $worker := .Values.worker }}
{{- $privileged := or (include "nodemark.gpus" .) ($worker.securityContext).privileged }}
{{- $defaults := ternary (include "nodemark.unprivileged" .) "privileged: true\nreadOnlyRootFilesystem: true" (empty $privileged) }}
{{- $defaults = print "runAsUser: 0\n" $defaults (include "nodemark.fields" (pick $worker "seLinuxOptions")) }}
{{- include "nodemark.override" (list $defaults $worker.securityContext) }}
{{- end }}

{{/*
The fields of a read-only mount from the host, for use inside braces. They also make the mounts below it
read-only, where the node's runtime can. Kubernetes 1.30 drops that field, which Argo CD would show as
a difference, and no version allows it together with mount propagation.
*/}}
{{- define "nodemark.readOnly" -}}
readOnly: true{{ if semverCompare ">=1.31.0-0" .Capabilities.KubeVersion.Version }}, recursiveReadOnly: IfPossible{{ end }}
{{- end }}

{{/*
Takes a component's values. The defaults are lenient: a start may wait for the API server, and a busy
node must not cause a restart.
*/}}
{{- define "nodemark.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: http}
  {{- include "nodemark.override" (list "{periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 300}" .startupProbe) | nindent 2 }}
livenessProbe:
  httpGet: {path: /healthz, port: http}
  {{- include "nodemark.override" (list "{periodSeconds: 20, timeoutSeconds: 10, failureThreshold: 6}" .livenessProbe) | nindent 2 }}
readinessProbe:
  httpGet: {path: /readyz, port: http}
  {{- include "nodemark.override" (list "{periodSeconds: 5, timeoutSeconds: 5}" .readinessProbe) | nindent 2 }}
{{- end }}
