{{- if include "nodemark.dra" . -}}
# Pods must start while the master is away, so workers talk to the API server themselves.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "nodemark.clusterMetadata" (list . "nodemark-dra" "worker") }}
rules:
  {{- if not .Values.shadow }}
  # To prepare a claim. Without `list`, a worker can read only the claims whose names it knows.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  # The policy below confines these to the worker's own node.
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [create, update, delete]
  {{- end }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "nodemark.clusterMetadata" (list . "nodemark-dra" "worker") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodemark-dra}
subjects:
  - {kind: ServiceAccount, name: nodemark-worker, namespace: {{ quote .Release.Namespace }}}
{{- if not .Values.shadow }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "nodemark.clusterMetadata" (list . "nodemark-dra" "policy") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceslices], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: from-a-worker
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:nodemark-worker'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
  validations:
    - expression: >-
        variables.node != '' && [object, oldObject].all(slice, slice == null ||
        slice.spec.driver == 'gpu.nvidia.com' && slice.spec.?nodeName.orValue('') == variables.node &&
        slice.spec.pool.name == variables.node)
      reason: Forbidden
      message: a worker may write only the slices of gpu.nvidia.com on its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "nodemark.clusterMetadata" (list . "nodemark-dra" "policy") }}
spec:
  policyName: nodemark-dra
  validationActions: [Deny]
{{- if include "nodemark.unlessFalse" .Values.nvidia.dra.deviceClasses }}
{{- range $type := list "gpu" "mig" }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
{{ include "nodemark.clusterMetadata" (list $ (print $type ".nvidia.com") "worker") }}
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{{ $type }}'
  {{- if eq $type "gpu" }}
  # With the feature gate DRAExtendedResource, a node in DRA mode also takes pods that ask for this.
  extendedResourceName: nvidia.com/gpu
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
