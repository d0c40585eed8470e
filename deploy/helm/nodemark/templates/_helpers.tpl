{{/*
Names are fixed, since `nodemark admin` and the workers find things by them, and no label names the
release or its version. So the kustomize base is what this chart renders.
*/}}

{{/* The standard labels. Takes the component's name. */}}
{{- define "nodemark.labels" -}}
app.kubernetes.io/name: nodemark
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* An object's metadata. Takes a list: the context, the name, the component. */}}
{{- define "nodemark.metadata" -}}
metadata:
  name: {{ index . 1 }}
  namespace: {{ (index . 0).Release.Namespace | quote }}
  labels:
    {{- include "nodemark.labels" (index . 2) | nindent 4 }}
{{- end }}

{{/* A pod template's metadata. Takes a list: the component, its values. */}}
{{- define "nodemark.podMetadata" -}}
metadata:
  labels:
    {{- include "nodemark.labels" (index . 0) | nindent 4 }}
    {{- with omit ((index . 1).podLabels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/component" }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with (index . 1).podAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* The fields that every pod's spec has. */}}
{{- define "nodemark.pod" -}}
# Flags read NODEMARK_* variables, and service links would set NODEMARK_MASTER_PORT and the like.
enableServiceLinks: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* A pod's scheduling fields. Takes a component's values. */}}
{{- define "nodemark.placement" -}}
{{- range $key := list "priorityClassName" "nodeSelector" "affinity" "tolerations" }}
{{- with get $ $key }}
{{ toYaml (dict $key .) }}
{{- end }}
{{- end }}
{{- end }}

{{/*
Takes a value that is on by default, and renders "true" unless that value is false. The value can be
missing after `helm upgrade --reuse-values` from a release that did not have it.
*/}}
{{- define "nodemark.unlessFalse" -}}
{{- if ne (toString .) "false" }}true{{ end }}
{{- end }}

{{/*
Like nodemark.placement, for a pod that must run even if a rule has tainted every node. Takes a
list: the component, its values.

The first toleration that matches a taint decides how long the pod stays. So the user's tolerations
come first, and the time limits for a dead node come before the toleration of every taint.

That last one also lets the scheduler choose a cordoned or dead node. The anti-affinity keeps a
replacement off the node that its predecessor is leaving: unlike a spread constraint, it counts
pods that are terminating.
*/}}
{{- define "nodemark.placementDespiteTaints" -}}
{{- $values := deepCopy (index . 1) }}
{{- $tolerations := $values.tolerations | default list }}
{{- range list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
{{- $tolerations = append $tolerations (dict "key" . "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 60) }}
{{- end }}
{{- $_ := set $values "tolerations" (append $tolerations (dict "operator" "Exists")) }}
{{- $siblings := dict "matchLabels" (include "nodemark.labels" (index . 0) | fromYaml) }}
{{- $term := dict "weight" 100 "podAffinityTerm" (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $siblings) }}
{{- $affinity := $values.affinity | default dict }}
{{- $anti := $affinity.podAntiAffinity | default dict }}
{{- $preferred := "preferredDuringSchedulingIgnoredDuringExecution" }}
{{- $_ := set $anti $preferred (append (get $anti $preferred | default list) $term) }}
{{- include "nodemark.placement" (set $values "affinity" (set $affinity "podAntiAffinity" $anti)) }}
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

{{/* Not empty if the worker reads NVIDIA GPUs. */}}
{{- define "nodemark.gpus" -}}
{{- if has "nvidia" .Values.worker.plugins }}true{{ end }}
{{- end }}

{{/* Not empty if the worker asks the kubelet for its config. */}}
{{- define "nodemark.configz" -}}
{{- if and .Values.topology.enabled (hasPrefix "https:" .Values.topology.kubeletConfigUri) }}true{{ end }}
{{- end }}

{{/* Settings that the worker and the MPS pod share. They are variables so that `kubectl exec` gets them too. */}}
{{- define "nodemark.nvidiaEnv" -}}
{{- with .Values.nvidia }}
{{- $env := dict }}
{{- if or .namedConfigs .existingConfigMap }}
{{- $_ := set $env "NODEMARK_NVIDIA_CONFIG_DIR" "/etc/nodemark/nvidia" }}
{{- with .defaultConfig }}{{ $_ := set $env "NODEMARK_NVIDIA_DEFAULT_CONFIG" . }}{{ end }}
{{- else }}
{{- $_ := set $env "NODEMARK_NVIDIA_CONFIG" "/etc/nodemark/nvidia/default" }}
{{- end }}
{{- if .gpuOperator.enabled }}{{ $_ := set $env "NODEMARK_GPU_OPERATOR" "true" }}{{ end }}
{{- if .mps.enabled }}{{ $_ := set $env "MPS_ROOT" .mps.root }}{{ end }}
{{- range $name, $value := .env }}{{ $_ := set $env $name $value }}{{ end }}
{{- include "nodemark.env" $env }}
{{- end }}
{{- end }}

{{- define "nodemark.nvidiaVolume" -}}
- {name: nvidia, configMap: {name: {{ .Values.nvidia.existingConfigMap | default "nodemark-nvidia" | quote }}}}
{{- end }}

{{/* Places a pod on the GPU nodes that have a worker. Takes a list: the context, those nodes' labels. */}}
{{- define "nodemark.gpuPlacement" -}}
{{- $worker := (index . 0).Values.worker }}
{{- $placement := pick $worker "priorityClassName" "affinity" "tolerations" }}
{{- include "nodemark.placement" (set $placement "nodeSelector" (merge (index . 1) ($worker.nodeSelector | default dict))) }}
{{- end }}

{{/* A binding's body. Takes a list: the context, the kind of role, the name of both role and account. */}}
{{- define "nodemark.binding" -}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ index . 1 }}, name: {{ index . 2 }}}
subjects:
  - {kind: ServiceAccount, name: {{ index . 2 }}, namespace: {{ (index . 0).Release.Namespace | quote }}}
{{- end }}

{{/* The probes are lenient: a start may wait for the API server, and a busy node must not cause a restart. */}}
{{- define "nodemark.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 300
livenessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}
