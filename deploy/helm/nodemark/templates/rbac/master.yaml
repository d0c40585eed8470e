apiVersion: v1
kind: ServiceAccount
{{ include "nodemark.metadata" (list . "nodemark-master" "master") }}
  {{- include "nodemark.fields" (.Values.master.serviceAccount | default dict) | indent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "nodemark.clusterMetadata" (list . "nodemark-master" "master") }}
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
  # The master reads these CRDs to tell whether a rule or NodeFeature was deleted, or lost with its
  # CRD.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [nodefeaturerules.nfd.k8s-sigs.io, nodefeatures.nfd.k8s-sigs.io]
    verbs: [list]
  # The brake and `plan` read which labels DaemonSets select on.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list, watch]
  # Events about Nodes and rules go in `default`, and those about NodeFeatures and groups in their
  # own namespaces.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # With the public keys that sign tokens, the master rejects a forged token without a TokenReview.
  - nonResourceURLs: [/openid/v1/jwks]
    verbs: [get]
  {{- if not .Values.shadow }}
  # The status holds extended resources.
  - apiGroups: [""]
    resources: [nodes, nodes/status]
    verbs: [patch]
  # The master garbage-collects the NodeFeatures of deleted Nodes.
  - apiGroups: [nfd.k8s-sigs.io]
    resources: [nodefeatures]
    verbs: [delete]
  - apiGroups: [nfd.k8s-sigs.io]
    resources: [nodefeaturegroups/status]
    verbs: [patch]
  # `delete` is for the objects of deleted Nodes, and for those that no worker keeps up to date.
  - apiGroups: [topology.node.k8s.io]
    resources: [noderesourcetopologies]
    verbs: [create, patch, delete]
  # The master keeps the webhook's caBundle current. It cannot create the object, so this grants
  # nothing while the webhook is off.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [nodemark-fpga]
    verbs: [get, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "nodemark.clusterMetadata" (list . "nodemark-master" "master") }}
{{ include "nodemark.binding" (list . "ClusterRole" "nodemark-master") }}
---
# The master creates these objects by server-side apply, for which RBAC can limit `create` by name.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "nodemark.metadata" (list . "nodemark-master" "master") }}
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
{{ include "nodemark.metadata" (list . "nodemark-master" "master") }}
{{ include "nodemark.binding" (list . "Role" "nodemark-master") }}
