# Without DRA, a worker may write nothing. Its account's token tells the master which node it is on.
apiVersion: v1
kind: ServiceAccount
{{ include "nodemark.metadata" (list . "nodemark-worker" "worker") }}
  {{- include "nodemark.fields" (.Values.worker.serviceAccount | default dict) | indent 2 }}
automountServiceAccountToken: false
{{- if include "nodemark.configz" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "nodemark.clusterMetadata" (list . "nodemark-worker" "worker") }}
rules:
  - apiGroups: [""]
    resources: [nodes/configz]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "nodemark.clusterMetadata" (list . "nodemark-worker" "worker") }}
{{ include "nodemark.binding" (list . "ClusterRole" "nodemark-worker") }}
{{- end }}
