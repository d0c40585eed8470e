{{- if .Values.dashboard.enabled -}}
apiVersion: v1
kind: ConfigMap
{{ include "nodemark.metadata" (list . "nodemark-dashboard" "monitoring" .Values.dashboard.labels) }}
data:
  nodemark.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
