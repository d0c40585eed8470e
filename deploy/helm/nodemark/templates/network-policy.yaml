{{- if .Values.networkPolicy.enabled -}}
# `nodemark admin` connects through a port-forward, and probes come from the node, so no policy
# applies to them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "nodemark.metadata" (list . "nodemark-master" "master") }}
spec:
  podSelector:
    matchLabels:
      {{- include "nodemark.labels" "master" | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8443, protocol: TCP}]
      from:
        - podSelector:
            matchLabels:
              {{- include "nodemark.labels" "worker" | nindent 14 }}
    {{- if .Values.fpga.webhook.enabled }}
    # This port is open to all, since no selector can match the API server's address.
    - ports: [{port: 9443, protocol: TCP}]
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "nodemark.metadata" (list . "nodemark-metrics" "monitoring") }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: nodemark}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8080, protocol: TCP}]
      {{- with .Values.networkPolicy.metricsFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
