{{- /* A FlowSchema for the master's account. Takes a list: the context, a name, a priority level.
It ends inside `resourceRules`, which the caller fills. */}}
{{- define "nodemark.flowSchema" -}}
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
{{ include "nodemark.clusterMetadata" (list (index . 0) (index . 1) "master") }}
spec:
  # This comes before the schemas that match all of a ServiceAccount's requests, at 900 and 9000.
  matchingPrecedence: 850
  priorityLevelConfiguration: {name: {{ index . 2 }}}
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: nodemark-master, namespace: {{ quote (index . 0).Release.Namespace }}}
      resourceRules:
{{- end -}}

{{- if (.Values.flowSchema).enabled -}}
# The master's other requests stay where all ServiceAccounts' are, at level workload-low. So neither
# they nor other workloads delay the renewal of its Lease.
{{ include "nodemark.flowSchema" (list . "nodemark-lease" "leader-election") }}
        - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: ["*"], namespaces: [{{ quote .Release.Namespace }}]}
---
# These are the requests that `pause` and a login wait for.
{{ include "nodemark.flowSchema" (list . "nodemark-control" "workload-high") }}
        - {apiGroups: [""], resources: [configmaps], verbs: ["*"], namespaces: [{{ quote .Release.Namespace }}]}
        - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create], clusterScope: true}
        - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create], clusterScope: true}
{{- end }}
