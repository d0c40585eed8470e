{{- if and (include "nodemark.unlessFalse" .Values.protectCrds) (not .Values.shadow) -}}
# Deleting a CRD or a namespace deletes users' objects with it. This policy refuses that for
# nodemark's CRDs, whoever installed them, and for the namespace that kustomize makes.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "nodemark.clusterMetadata" (list . "nodemark-deletion" "policy") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [namespaces], operations: [DELETE]}
      - apiGroups: [apiextensions.k8s.io]
        apiVersions: [v1]
        resources: [customresourcedefinitions]
        operations: [DELETE]
        resourceNames:
          - acceleratorfunctions.fpga.intel.com
          - fpgaregions.fpga.intel.com
          - nodefeaturegroups.nfd.k8s-sigs.io
          - nodefeaturerules.nfd.k8s-sigs.io
          - nodefeatures.nfd.k8s-sigs.io
          - noderesourcetopologies.topology.node.k8s.io
  matchConditions:
    # The namespace is matched by a label, since an overlay may rename it.
    - name: not-another-namespace
      expression: >-
        request.resource.resource != 'namespaces' ||
        has(oldObject.metadata.labels) && 'nodemark.io/protected' in oldObject.metadata.labels
  validations:
    - expression: >-
        has(oldObject.metadata.annotations) && 'nodemark.io/allow-delete' in oldObject.metadata.annotations &&
        oldObject.metadata.annotations['nodemark.io/allow-delete'] == 'true'
      reason: Forbidden
      message: >-
        it is kept, because the objects in it would be deleted too.
        To delete it and them, first annotate it with nodemark.io/allow-delete=true
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "nodemark.clusterMetadata" (list . "nodemark-deletion" "policy") }}
spec:
  policyName: nodemark-deletion
  validationActions: [Deny]
{{- end }}
