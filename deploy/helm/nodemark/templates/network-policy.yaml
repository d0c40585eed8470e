{{- /* The egress rules that every pod with a network needs. OpenShift's DNS pods listen on 5353. */}}
{{- define "nodemark.commonEgress" -}}
- ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}{{ if .Values.openshift }}, {port: 5353, protocol: UDP}, {port: 5353, protocol: TCP}{{ end }}]
{{- include "nodemark.items" .Values.networkPolicy.extraEgress }}
{{- end -}}

{{- /* The egress rules of a pod that calls the API server. */}}
{{- define "nodemark.apiServerEgress" -}}
{{ include "nodemark.commonEgress" . }}
- ports:
    {{- range .Values.networkPolicy.apiServerPorts | default (list 443 6443 8443 16443) }}
    - {port: {{ int . }}, protocol: TCP}
    {{- end }}
  {{- include "nodemark.fields" (dict "to" .Values.networkPolicy.apiServerTo) | indent 2 }}
{{- end -}}

{{- if .Values.networkPolicy.enabled -}}
{{- $policy := .Values.networkPolicy -}}
{{- $ports := include "nodemark.ports" . | fromYaml -}}
# `nodemark admin` connects through a port-forward, and probes come from the node, so no policy
# applies to them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "nodemark.metadata" (list . "nodemark-master" "master") }}
spec:
  podSelector:
    matchLabels:
      {{- include "nodemark.selector" "master" | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: {{ $ports.grpc }}, protocol: TCP}]
      {{- if .Values.worker.hostNetwork }}
      # No selector matches a pod that has its node's address.
      {{- include "nodemark.fields" (dict "from" $policy.nodes) | indent 6 }}
      {{- else }}
      from:
        - podSelector:
            matchLabels:
              {{- include "nodemark.selector" "worker" | nindent 14 }}
      {{- end }}
    {{- if .Values.fpga.webhook.enabled }}
    # This port is open to all, since no selector can match the API server's address.
    - ports: [{port: {{ $ports.webhook }}, protocol: TCP}]
    {{- end }}
  egress:
    {{- include "nodemark.apiServerEgress" . | nindent 4 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "nodemark.metadata" (list . "nodemark-worker" "worker") }}
spec:
  podSelector:
    matchLabels:
      {{- include "nodemark.selector" "worker" | nindent 6 }}
  policyTypes: [Egress]
  egress:
    {{- include (empty (include "nodemark.dra" .) | ternary "nodemark.commonEgress" "nodemark.apiServerEgress") . | nindent 4 }}
    - ports: [{port: {{ $ports.grpc }}, protocol: TCP}]
      {{- if .Values.master.hostNetwork }}
      {{- include "nodemark.fields" (dict "to" $policy.nodes) | indent 6 }}
      {{- else }}
      to:
        - podSelector:
            matchLabels:
              {{- include "nodemark.selector" "master" | nindent 14 }}
      {{- end }}
    {{- if include "nodemark.configz" . }}
    {{- $authority := index (splitList "/" .Values.topology.kubeletConfigUri) 2 }}
    - ports: [{port: {{ regexFind ":[0-9]+$" $authority | trimPrefix ":" | default 443 }}, protocol: TCP}]
      {{- include "nodemark.fields" (dict "to" $policy.nodes) | indent 6 }}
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
    - ports:
        {{- range list $ports.master $ports.worker | uniq }}
        - {port: {{ . }}, protocol: TCP}
        {{- end }}
      {{- include "nodemark.fields" (dict "from" $policy.metricsFrom) | indent 6 }}
{{- end }}
