{{- if include "nodemark.unlessFalse" .Values.viewerRole -}}
# `nodemark admin` acts as this account for a user who may not act as nodemark-admin.
apiVersion: v1
kind: ServiceAccount
{{ include "nodemark.metadata" (list . "nodemark-viewer" "admin") }}
automountServiceAccountToken: false
---
# A viewer can also mint this account's token for the API server, so it must get no other permission.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "nodemark.metadata" (list . "nodemark-viewer" "admin") }}
rules:
  - apiGroups: [nodemark.io]
    resources: [pool]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "nodemark.metadata" (list . "nodemark-viewer" "admin") }}
{{ include "nodemark.binding" (list . "Role" "nodemark-viewer") }}
---
# Bind this to the people and CI jobs that may run only the commands that read.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "nodemark.metadata" (list . "nodemark-viewer-login" "admin") }}
rules:
  {{- include "nodemark.loginRules" "nodemark-viewer" | nindent 2 }}
---
# RBAC cannot limit a port-forward to the masters, whose pods' names vary. Without this policy a viewer
# would reach every pod of the namespace and, through a worker with hostNetwork, whatever listens on
# its node's loopback address.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "nodemark.clusterMetadata" (list . "nodemark-viewer" "policy") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/portforward], operations: [CONNECT]}
  # A viewer is known by the tokens that they may mint. No namespace is named, since an overlay may
  # rename it.
  matchConditions:
    - name: from-a-viewer
      expression: >-
        authorizer.group('').resource('serviceaccounts').subresource('token')
        .namespace(request.namespace).name('nodemark-viewer').check('create').allowed()
  validations:
    - expression: >-
        request.name.startsWith('nodemark-master-') ||
        authorizer.group('').resource('serviceaccounts').subresource('token')
        .namespace(request.namespace).name('nodemark-admin').check('create').allowed()
      reason: Forbidden
      message: role nodemark-viewer-login may forward a port only to a master
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "nodemark.clusterMetadata" (list . "nodemark-viewer" "policy") }}
spec:
  policyName: nodemark-viewer
  validationActions: [Deny]
{{- end }}
