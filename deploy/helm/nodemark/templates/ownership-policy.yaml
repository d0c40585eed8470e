{{- if and (include "nodemark.unlessFalse" .Values.protectOwnership) (not .Values.shadow) -}}
# The master removes from a Node whatever these annotations list and no input gives. A kubelet may
# write any annotation of its own Node, so without this policy it could list a label or a taint that
# an admin has put there, and have the master remove it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "nodemark.clusterMetadata" (list . "nodemark-ownership" "policy") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A write to the status can change annotations too.
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: from-a-node
      expression: has(request.userInfo.groups) && 'system:nodes' in request.userInfo.groups
  variables:
    - name: before
      expression: "oldObject != null && has(oldObject.metadata.annotations) ? oldObject.metadata.annotations : {}"
    - name: after
      expression: "has(object.metadata.annotations) ? object.metadata.annotations : {}"
    # The optional prefix is the name of any instance.
    - name: pattern
      expression: >-
        r'^(.+\.)?(nfd\.node\.kubernetes\.io/(feature-labels|feature-annotations|extended-resources|taints)|nodemark\.io/(workerless|taken-over))$'
  validations:
    # A heartbeat passes on the first line, so no number of annotations can take it over CEL's cost limit.
    - expression: >-
        variables.after == variables.before ||
        variables.before.all(key, key in variables.after || !key.matches(variables.pattern)) &&
        variables.after.all(key,
        key in variables.before && variables.before[key] == variables.after[key] || !key.matches(variables.pattern))
      reason: Forbidden
      message: a node may not add, change or remove the annotations that record what nodemark owns
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "nodemark.clusterMetadata" (list . "nodemark-ownership" "policy") }}
spec:
  policyName: nodemark-ownership
  validationActions: [Deny]
{{- end }}
