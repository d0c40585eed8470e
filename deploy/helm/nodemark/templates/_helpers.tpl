{{/*
Names are fixed, since `nodemark admin` and the workers find things by them, and no label names the
release or its version. So the kustomize base is what this chart renders.

A value that an earlier release lacked is missing after `helm upgrade --reuse-values`, so the
templates give such values their defaults themselves.
*/}}

{{/* The labels that select a component's pods. Takes the component's name. */}}
{{- define "nodemark.selector" -}}
app.kubernetes.io/name: nodemark
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* An object's labels. Takes a list: the context, the component, and any maps of further labels. */}}
{{- define "nodemark.labels" -}}
{{- $selector := include "nodemark.selector" (index . 1) }}
{{- $labels := dict }}
{{- range prepend (slice . 2) (index . 0).Values.commonLabels }}
{{- range $key, $value := . }}{{ $_ := set $labels $key $value }}{{ end }}
{{- end }}
{{- $selector }}
{{- with omit $labels "app.kubernetes.io/name" "app.kubernetes.io/component" }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* An object's metadata. Takes a list: the context, the name, the component, and any maps of further labels. */}}
{{- define "nodemark.metadata" -}}
metadata:
  name: {{ index . 1 }}
  namespace: {{ (index . 0).Release.Namespace | quote }}
  labels:
    {{- include "nodemark.labels" (prepend (slice . 2) (index . 0)) | nindent 4 }}
{{- end }}

{{/* The metadata of an object that has no namespace. Takes a list: the context, the name, the component. */}}
{{- define "nodemark.clusterMetadata" -}}
metadata:
  name: {{ index . 1 }}
  labels:
    {{- include "nodemark.labels" (list (index . 0) (index . 2)) | nindent 4 }}
{{- end }}

{{/* Takes a map, and renders those of its entries that are not empty, each after a line break. */}}
{{- define "nodemark.fields" -}}
{{- range $key, $value := . }}
{{- with $value }}
{{ toYaml (dict $key .) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a list or a map, and renders it after a line break unless it is empty. */}}
{{- define "nodemark.items" -}}
{{- with . }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/*
Takes a list: a map of defaults as YAML, and the user's map. Renders the first, with each key that the
second has replaced whole. A null counts as unset.
*/}}
{{- define "nodemark.override" -}}
{{- $map := fromYaml (index . 0) }}
{{- range $key, $value := index . 1 }}
{{- if not (kindIs "invalid" $value) }}{{ $_ := set $map $key $value }}{{ end }}
{{- end }}
{{- toYaml $map }}
{{- end }}

{{/*
The ports, as YAML. On a host's network they default to ones that differ from each other and from
NFD's, and that other programs rarely have.
*/}}
{{- define "nodemark.ports" -}}
{{- with .Values }}
{{- $master := .master.hostNetwork | default false -}}
grpc: {{ .master.grpcPort | default (ternary 18443 8443 $master) | int }}
master: {{ .master.port | default (ternary 18081 8080 $master) | int }}
webhook: {{ .fpga.webhook.port | default (ternary 19443 9443 $master) | int }}
worker: {{ .worker.port | default (ternary 18080 8080 (.worker.hostNetwork | default false)) | int }}
{{- end }}
{{- end }}

{{/* Takes a value that is on by default, and renders "true" unless that value is false. */}}
{{- define "nodemark.unlessFalse" -}}
{{- if ne (toString .) "false" }}true{{ end }}
{{- end }}

{{/* Not empty if the worker reads NVIDIA GPUs. */}}
{{- define "nodemark.gpus" -}}
{{- if has "nvidia" .Values.worker.plugins }}true{{ end }}
{{- end }}

{{/* Not empty if workers may hand out GPUs through DRA. */}}
{{- define "nodemark.dra" -}}
{{- if (.Values.nvidia.dra).enabled }}true{{ end }}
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
{{- /* The chart's own ConfigMap has nvidia.config as `default`, which the operator's fallback would skip. */}}
{{- if and .gpuOperator.enabled (not .existingConfigMap) }}{{ $_ := set $env "FALLBACK_STRATEGIES" "named" }}{{ end }}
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

{{/* A binding's body. Takes a list: the context, the kind of role, the name of both role and account. */}}
{{- define "nodemark.binding" -}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ index . 1 }}, name: {{ index . 2 }}}
subjects:
  - {kind: ServiceAccount, name: {{ index . 2 }}, namespace: {{ (index . 0).Release.Namespace | quote }}}
{{- end }}

{{/* The rules that `nodemark admin` needs to act as an account. Takes the account's name. */}}
{{- define "nodemark.loginRules" -}}
- apiGroups: [""]
  resources: [serviceaccounts/token]
  resourceNames: [{{ . }}]
  verbs: [create]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [nodemark-ca]
  verbs: [get]
# These let `nodemark admin` find the leader, and reach it from outside the cluster.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get]
- apiGroups: [""]
  resources: [pods/portforward]
  verbs: [get, create]
{{- end }}
