# Generated from deploy/helm/nodemark/templates/rbac/admin.yaml by scripts/manifests.
# `nodemark admin` mints a short-lived token for this account, and presents it to the master.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nodemark-admin
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: admin
automountServiceAccountToken: false
---
# The resource `pool` does not exist. The master authorizes a caller by asking the API server
# whether that caller may access it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodemark-admin
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: admin
rules:
  - apiGroups: [nodemark.io]
    resources: [pool]
    verbs: [get, update]
---
# Bind this to the people who may run `nodemark admin`. A cluster admin does not need it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodemark-admin-login
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: admin
rules:
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [nodemark-admin]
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nodemark-admin
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: admin
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodemark-admin}
subjects:
  - {kind: ServiceAccount, name: nodemark-admin, namespace: "nodemark"}
