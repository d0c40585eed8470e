{{- if .Values.fpga.webhook.enabled -}}
# The master fills in caBundle, and keeps it current.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "nodemark.clusterMetadata" (list . "nodemark-fpga" "master") }}
webhooks:
  - name: fpga.mutator.webhooks.intel.com
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: nodemark-master, namespace: {{ quote .Release.Namespace }}, port: 443, path: /pods}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    # Pods without an FPGA skip the webhook, so they neither wait for the master nor fail while it
    # is down.
    matchConditions:
      - name: asks-for-an-fpga
        expression: >-
          {{- range $index, $list := list "containers" "initContainers" }}
          {{ if $index }}|| {{ end }}has(object.spec.{{ $list }}) && object.spec.{{ $list }} != null &&
          object.spec.{{ $list }}.exists(c, has(c.resources) && (
          has(c.resources.limits) && c.resources.limits.exists(name, name.startsWith('fpga.intel.com/')) ||
          has(c.resources.requests) && c.resources.requests.exists(name, name.startsWith('fpga.intel.com/'))))
          {{- end }}
    failurePolicy: {{ .Values.fpga.webhook.failurePolicy }}
    # The webhook must also see containers and variables that a later webhook adds.
    reinvocationPolicy: IfNeeded
    sideEffects: None
    timeoutSeconds: 10
{{- end }}
