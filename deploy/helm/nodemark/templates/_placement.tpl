{{/* A pod's scheduling fields. Takes a component's values. */}}
{{- define "nodemark.placement" -}}
{{- range $key := list "priorityClassName" "nodeSelector" "affinity" "tolerations" }}
{{- include "nodemark.fields" (pick $ $key) }}
{{- end }}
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
{{- $siblings := dict "matchLabels" (include "nodemark.selector" (index . 0) | fromYaml) }}
{{- $term := dict "weight" 100 "podAffinityTerm" (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $siblings) }}
{{- $affinity := $values.affinity | default dict }}
{{- $anti := $affinity.podAntiAffinity | default dict }}
{{- $preferred := "preferredDuringSchedulingIgnoredDuringExecution" }}
{{- $_ := set $anti $preferred (append (get $anti $preferred | default list) $term) }}
{{- include "nodemark.placement" (set $values "affinity" (set $affinity "podAntiAffinity" $anti)) }}
{{- end }}

{{/* Places a pod on the GPU nodes that have a worker. Takes a list: the context, those nodes' labels. */}}
{{- define "nodemark.gpuPlacement" -}}
{{- $worker := (index . 0).Values.worker }}
{{- $placement := pick $worker "priorityClassName" "affinity" "tolerations" }}
{{- include "nodemark.placement" (set $placement "nodeSelector" (merge (index . 1) ($worker.nodeSelector | default dict))) }}
{{- end }}
