{{- define "nodemark.pruneMetadata" -}}
name: nodemark-prune
labels:
  {{- include "nodemark.labels" (list $ "prune") | nindent 2 }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end -}}
{{- if .Values.pruneOnUninstall -}}
# The job has its own account, since the master's is already deleted when this hook runs.
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ quote .Release.Namespace }}
  {{- include "nodemark.pruneMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "nodemark.pruneMetadata" . | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [topology.node.k8s.io]
    resources: [noderesourcetopologies]
    verbs: [list, delete]
  # Prune reads these because it refuses to run while a master does, or during a hand-back to NFD.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ list "nodemark-master" .Values.instance | compact | join "." | quote }}]
    verbs: [list]
  - apiGroups: [nfd.k8s-sigs.io]
    resources: [nodefeatures]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "nodemark.pruneMetadata" . | nindent 2 }}
{{ include "nodemark.binding" (list . "ClusterRole" "nodemark-prune") }}
{{- if .Values.networkPolicy.enabled }}
---
# The release's other policies are already deleted when this hook runs.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  namespace: {{ quote .Release.Namespace }}
  {{- include "nodemark.pruneMetadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "nodemark.selector" "prune" | nindent 6 }}
  policyTypes: [Egress]
  egress:
    {{- include "nodemark.apiServerEgress" . | nindent 4 }}
{{- end }}
{{- if and .Values.openshift .Values.master.hostNetwork }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: {{ quote .Release.Namespace }}
  {{- include "nodemark.pruneMetadata" . | nindent 2 }}
{{ include "nodemark.hostNetworkBinding" (list . "nodemark-prune") }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ quote .Release.Namespace }}
  {{- include "nodemark.pruneMetadata" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 3
  template:
    {{- include "nodemark.podMetadata" (list . "prune" .Values.master) | nindent 4 }}
    spec:
      serviceAccountName: nodemark-prune
      restartPolicy: Never
      {{- include "nodemark.pod" (list . .Values.master) | nindent 6 }}
      # Every node may have a taint that this job is meant to remove.
      {{- include "nodemark.placementDespiteTaints" (list "prune" (pick .Values.master "nodeSelector" "affinity")) | indent 6 }}
      containers:
        - name: prune
          args: [prune]
          {{- include "nodemark.container" . | nindent 10 }}
            {{- with .Values.instance }}
            - {name: NODEMARK_INSTANCE, value: {{ quote . }}}
            {{- end }}
            {{- /* On a host's network, these often say where the API server is. */}}
            {{- include "nodemark.env" (pick .Values.master.env "KUBERNETES_SERVICE_HOST" "KUBERNETES_SERVICE_PORT") | indent 12 }}
          resources:
            {{- toYaml .Values.master.resources | nindent 12 }}
          securityContext:
            {{- include "nodemark.masterSecurityContext" . | nindent 12 }}
{{- end }}
