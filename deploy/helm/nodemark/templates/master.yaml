{{- $master := .Values.master -}}
{{- $ports := include "nodemark.ports" . | fromYaml -}}
apiVersion: v1
kind: ConfigMap
{{ include "nodemark.metadata" (list . "nodemark-master" "master") }}
data:
  master.yaml: |
    {{- toYaml ($master.config | default dict) | nindent 4 }}
---
apiVersion: v1
kind: Service
{{ include "nodemark.metadata" (list . "nodemark-master" "master") }}
spec:
  selector:
    {{- include "nodemark.selector" "master" | nindent 4 }}
  ports:
    # The port is not named grpc, because a service mesh would then treat it as plaintext.
    - {name: tls, port: 8443, targetPort: tls, protocol: TCP}
    {{- if .Values.fpga.webhook.enabled }}
    - {name: tls-fpga, port: 443, targetPort: tls-fpga, protocol: TCP}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "nodemark.metadata" (list . "nodemark-master" "master") }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "nodemark.selector" "master" | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "nodemark.metadata" (list . "nodemark-master" "master") }}
  {{- include "nodemark.fields" (dict "annotations" $master.deploymentAnnotations) | indent 2 }}
spec:
  replicas: {{ int $master.replicas }}
  {{- include "nodemark.revisionHistoryLimit" $master | indent 2 }}
  strategy:
    {{- /* On the hosts' network a further master needs a further node, and there may be none. */}}
    {{- $surge := ternary 1 0 (empty $master.hostNetwork) }}
    {{- include "nodemark.updateStrategy" (list (dict "maxSurge" $surge "maxUnavailable" (sub 1 $surge)) $master.updateStrategy) | nindent 4 }}
  selector:
    matchLabels:
      {{- include "nodemark.selector" "master" | nindent 6 }}
  template:
    {{- include "nodemark.podMetadata" (list . "master" $master) | nindent 4 }}
    spec:
      serviceAccountName: nodemark-master
      {{- include "nodemark.pod" (list . $master) | nindent 6 }}
      {{- if include "nodemark.unlessFalse" $master.tolerateAllTaints }}
      {{- include "nodemark.placementDespiteTaints" (list "master" $master) | indent 6 }}
      {{- else }}
      {{- $tolerations := $master.tolerations | default list }}
      {{- with .Values.startupTaint }}
      {{- $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}
      {{- end }}
      {{- include "nodemark.placement" (set (omit $master "tolerations") "tolerations" $tolerations) | indent 6 }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          # With a maxSkew of 1, this would score as high as the anti-affinity, and could cancel it
          # out.
          maxSkew: 3
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "nodemark.selector" "master" | nindent 14 }}
      {{- include "nodemark.fields" (pick $master "initContainers") | indent 6 }}
      containers:
        - name: master
          args:
            - master
            - --config=/etc/nodemark/config/master.yaml
            {{- if ne (int $ports.grpc) 8443 }}
            - --listen=:{{ $ports.grpc }}
            {{- end }}
            {{- if ne (int $ports.master) 8080 }}
            - --http-listen=:{{ $ports.master }}
            {{- end }}
            - --parallelism={{ int .Values.parallelism }}
            - --max-qps={{ int .Values.maxQps }}
            {{- with toJson .Values.maxRemovals | trimAll "\"" }}
            - --max-removals={{ . }}
            {{- end }}
            {{- with .Values.startupTaint }}
            - --startup-taint={{ . }}
            {{- end }}
            {{- with .Values.instance }}
            - {{ print "--instance=" . | quote }}
            {{- end }}
            {{- if .Values.shadow }}
            - --shadow
            {{- end }}
            {{- if .Values.fpga.webhook.enabled }}
            - --fpga-webhook-listen=:{{ $ports.webhook }}
            {{- end }}
            {{- if $master.tlsSecret }}
            - --tls-cert-file=/etc/nodemark/tls/tls.crt
            - --tls-key-file=/etc/nodemark/tls/tls.key
            - --tls-ca-file=/etc/nodemark/tls/ca.crt
            {{- end }}
            {{- range $master.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- include "nodemark.container" . | nindent 10 }}
            - {name: NODEMARK_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: NODEMARK_ADVERTISE_ADDRESS, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- include "nodemark.env" $master.env | indent 12 }}
            {{- include "nodemark.items" $master.extraEnvs | indent 12 }}
          ports:
            - {name: tls, containerPort: {{ $ports.grpc }}, protocol: TCP}
            - {name: http, containerPort: {{ $ports.master }}, protocol: TCP}
            {{- if .Values.fpga.webhook.enabled }}
            - {name: tls-fpga, containerPort: {{ $ports.webhook }}, protocol: TCP}
            {{- end }}
          {{- include "nodemark.probes" $master | nindent 10 }}
          resources:
            {{- toYaml $master.resources | nindent 12 }}
          securityContext:
            {{- include "nodemark.masterSecurityContext" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/nodemark/config, readOnly: true}
            {{- if $master.tlsSecret }}
            - {name: tls, mountPath: /etc/nodemark/tls, readOnly: true}
            {{- end }}
            {{- include "nodemark.items" $master.extraVolumeMounts | indent 12 }}
      volumes:
        - {name: config, configMap: {name: nodemark-master}}
        {{- with $master.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- include "nodemark.items" $master.extraVolumes | indent 8 }}
