# Generated from deploy/helm/nodemark/templates/rbac/viewer.yaml by scripts/manifests.
# `nodemark admin` acts as this account for a user who may not act as nodemark-admin.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nodemark-viewer
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: admin
automountServiceAccountToken: false
---
# A viewer can also mint this account's token for the API server, so it must get no other permission.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodemark-viewer
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: admin
rules:
  - apiGroups: [nodemark.io]
    resources: [pool]
    verbs: [get]
---
# Bind this to the people and CI jobs that may run only the commands that read.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodemark-viewer-login
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: admin
rules:
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [nodemark-viewer]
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
  name: nodemark-viewer
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: admin
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodemark-viewer}
subjects:
  - {kind: ServiceAccount, name: nodemark-viewer, namespace: "nodemark"}
---
# RBAC cannot limit a port-forward to the masters, whose pods' names vary. Without this policy a viewer
# would reach every pod of the namespace and, through a worker with hostNetwork, whatever listens on
# its node's loopback address.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodemark-viewer
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: policy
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
metadata:
  name: nodemark-viewer
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: policy
spec:
  policyName: nodemark-viewer
  validationActions: [Deny]
