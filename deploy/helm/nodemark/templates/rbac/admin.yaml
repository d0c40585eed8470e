# `nodemark admin` mints a short-lived token for this account, and presents it to the master.
apiVersion: v1
kind: ServiceAccount
{{ include "nodemark.metadata" (list . "nodemark-admin" "admin") }}
automountServiceAccountToken: false
---
# The resource `pool` does not exist. The master authorizes a caller by asking the API server
# whether that caller may access it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "nodemark.metadata" (list . "nodemark-admin" "admin") }}
rules:
  - apiGroups: [nodemark.io]
    resources: [pool]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "nodemark.metadata" (list . "nodemark-admin" "admin") }}
{{ include "nodemark.binding" (list . "Role" "nodemark-admin") }}
---
# Bind this to the people who may run `nodemark admin`. A cluster admin does not need it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "nodemark.metadata" (list . "nodemark-admin-login" "admin") }}
rules:
  {{- include "nodemark.loginRules" "nodemark-admin" | nindent 2 }}
