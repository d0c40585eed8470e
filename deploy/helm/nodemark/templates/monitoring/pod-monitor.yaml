{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "nodemark.metadata" (list . "nodemark" "monitoring" .Values.podMonitor.labels) }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: nodemark}
  podMetricsEndpoints:
    - port: http
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
