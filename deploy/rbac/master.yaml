# Generated from deploy/helm/nodemark/templates/rbac/master.yaml by scripts/manifests.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nodemark-master
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: master
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodemark-master
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: master
rules:
  # No `get`: every write is computed from the watch.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # For restrictions.nodeFeatureNamespaceSelector.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  - apiGroups: [nfd.k8s-sigs.io]
    resources: [nodefeaturerules, nodefeaturegroups, nodefeatures]
    verbs: [list, watch]
  - apiGroups: [topology.node.k8s.io]
    resources: [noderesourcetopologies]
    verbs: [list, watch]
  - apiGroups: [fpga.intel.com]
    resources: [acceleratorfunctions, fpgaregions]
    verbs: [list, watch]
  # Rules and NodeFeatures that go because their CRD does are unknown, not deleted.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [nodefeaturerules.nfd.k8s-sigs.io, nodefeatures.nfd.k8s-sigs.io]
    verbs: [list]
  # The brake and `plan` read which labels they select on.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list, watch]
  # About Nodes and rules in `default`, and about NodeFeatures and groups wherever they are.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # The public keys of tokens, so that forged ones cost no review.
  - nonResourceURLs: [/openid/v1/jwks]
    verbs: [get]
  # The status holds extended resources.
  - apiGroups: [""]
    resources: [nodes, nodes/status]
    verbs: [patch]
  # To collect the objects of deleted Nodes.
  - apiGroups: [nfd.k8s-sigs.io]
    resources: [nodefeatures]
    verbs: [delete]
  - apiGroups: [nfd.k8s-sigs.io]
    resources: [nodefeaturegroups/status]
    verbs: [patch]
  # `delete` collects those of deleted Nodes, and withdraws those that no worker keeps true.
  - apiGroups: [topology.node.k8s.io]
    resources: [noderesourcetopologies]
    verbs: [create, patch, delete]
  # For its caBundle. The master cannot create it, so this gives nothing while the webhook is off.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [nodemark-fpga]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nodemark-master
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: master
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodemark-master}
subjects:
  - {kind: ServiceAccount, name: nodemark-master, namespace: "nodemark"}
---
# The master makes these objects by server-side apply, whose `create` RBAC can limit by name.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodemark-master
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: master
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [nodemark-ca]
    verbs: [get, create, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [nodemark-ca, nodemark-state]
    verbs: [get, create, patch]
  # The leader puts this object back when someone else changes or deletes it.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [nodemark-state]
    verbs: [list, watch]
  # Leader election. The Lease's name ends in any --instance, so it is not limited by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nodemark-master
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: master
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodemark-master}
subjects:
  - {kind: ServiceAccount, name: nodemark-master, namespace: "nodemark"}
