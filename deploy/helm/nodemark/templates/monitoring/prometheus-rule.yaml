{{- if .Values.prometheusRule.enabled -}}
{{- $values := .Values.prometheusRule -}}
{{- $file := .Files.Get "files/alerts.yaml" | fromYaml -}}
{{- $unknown := deepCopy ($values.alerts | default dict) -}}
{{- range $group := $file.groups -}}
{{- $rules := list -}}
{{- range $rule := $group.rules -}}
{{- $own := get $unknown $rule.alert | default dict -}}
{{- $_ := unset $unknown $rule.alert -}}

{{- /* A threshold replaces the number in the comparison that ends the expression, or else adds one. */ -}}
{{- if hasKey $own "threshold" -}}
{{- $threshold := toJson $own.threshold -}}
{{- $comparison := " ([<>]=?) [0-9][0-9. *]*$" -}}
{{- if hasPrefix "absent(" $rule.expr -}}
{{- fail (printf "prometheusRule.alerts.%s has no threshold" $rule.alert) -}}
{{- else if regexMatch $comparison $rule.expr -}}
{{- $_ := set $rule "expr" (regexReplaceAll $comparison $rule.expr (print " ${1} " $threshold)) -}}
{{- else -}}
{{- $_ := set $rule "expr" (printf "(%s) > %s" $rule.expr $threshold) -}}
{{- end -}}
{{- end -}}

{{- with $own.for }}{{ $_ := set $rule "for" . }}{{ end -}}
{{- with $values.runbookUrl }}{{ $_ := set $rule.annotations "runbook_url" (replace "{alert}" $rule.alert .) }}{{ end -}}
{{- $_ := mergeOverwrite $rule.labels ($values.alertLabels | default dict) ($own.labels | default dict) -}}
{{- $_ := mergeOverwrite $rule.annotations ($own.annotations | default dict) -}}
{{- if include "nodemark.unlessFalse" $own.enabled }}{{ $rules = append $rules $rule }}{{ end -}}
{{- end -}}
{{- $_ := set $group "rules" $rules -}}
{{- end -}}
{{- with keys $unknown -}}
{{- fail (printf "prometheusRule.alerts names %s, but docs/alerts.md lists no such alert" (sortAlpha . | join ", ")) -}}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "nodemark.metadata" (list . "nodemark" "monitoring" $values.labels) }}
spec:
  {{- toYaml $file | nindent 2 }}
{{- end }}
