{{- $worker := .Values.worker -}}
{{- $topology := .Values.topology -}}
{{- $gpus := include "nodemark.gpus" . -}}
{{- $serves := and (not (empty $worker.plugins)) (not .Values.shadow) -}}
{{- $fpgas := has "fpga" $worker.plugins -}}
{{- $kubelet := or $worker.plugins $topology.enabled -}}
{{- /* Device plugins always register in /var/lib/kubelet, whatever the kubelet's --root-dir is. */ -}}
{{- $apart := and $serves (ne (clean $worker.kubeletDir) "/var/lib/kubelet") -}}
{{- /* The host paths that discovery reads, for a worker that does not mount the whole host. */ -}}
{{- $sources := dict "boot" "/boot" "lib" "/lib" "proc" "/proc" "sys" "/sys" "usr" "/usr" "os-release" "/etc/os-release" "features" "/etc/kubernetes/node-feature-discovery" -}}
{{- if has "volumes" $worker.plugins }}{{ $_ := set $sources "dev" "/dev" }}{{ end -}}
apiVersion: v1
kind: ConfigMap
{{ include "nodemark.metadata" (list . "nodemark-worker" "worker") }}
data:
  worker.yaml: |
    {{- toYaml $worker.config | nindent 4 }}
  topology.yaml: |
    {{- toYaml $topology.config | nindent 4 }}
{{- if and $gpus (not .Values.nvidia.existingConfigMap) }}
---
apiVersion: v1
kind: ConfigMap
{{ include "nodemark.metadata" (list . "nodemark-nvidia" "worker") }}
data:
  {{- range $name, $config := merge (dict) .Values.nvidia.namedConfigs (dict "default" .Values.nvidia.config) }}
  {{ quote $name }}: |
    {{- kindIs "string" $config | ternary $config (toYaml $config) | nindent 4 }}
  {{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
{{ include "nodemark.metadata" (list . "nodemark-worker" "worker") }}
spec:
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: {{ toJson $worker.maxUnavailable }}}
  selector:
    matchLabels:
      {{- include "nodemark.labels" "worker" | nindent 6 }}
  template:
    {{- include "nodemark.podMetadata" (list "worker" $worker) | nindent 4 }}
    spec:
      serviceAccountName: nodemark-worker
      automountServiceAccountToken: {{ not (empty (include "nodemark.configz" .)) }}
      {{- include "nodemark.pod" . | nindent 6 }}
      {{- include "nodemark.placement" $worker | indent 6 }}
      containers:
        - name: worker
          args:
            - worker
            - --config=/etc/nodemark/config/worker.yaml
            - --http-listen=:8080
            - --plugins={{ join "," $worker.plugins | default "none" }}
            {{- if $fpgas }}
            - --fpga-mode={{ .Values.fpga.mode }}
            {{- end }}
            {{- if .Values.shadow }}
            - --shadow
            {{- end }}
            {{- if $kubelet }}
            - --kubelet-dir=/var/lib/kubelet
            {{- end }}
            {{- if $apart }}
            - --device-plugin-dir=/var/lib/kubelet-plugins/device-plugins
            {{- end }}
            {{- if $topology.enabled }}
            - --topology
            - --topology-config=/etc/nodemark/config/topology.yaml
            {{- with $topology.kubeletConfigUri }}
            - {{ print "--kubelet-config-uri=" . | quote }}
            {{- end }}
            {{- end }}
            {{- range $worker.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- include "nodemark.container" . | nindent 10 }}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: NODEMARK_HOST_ROOT, value: /host}
            - {name: NODEMARK_STATE_DIR, value: /var/lib/nodemark}
            # Where NVIDIA's runtime is the default, this keeps it from injecting the driver into
            # this pod.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- if $gpus }}
            {{- include "nodemark.nvidiaEnv" . | indent 12 }}
            {{- end }}
            {{- include "nodemark.env" $worker.env | indent 12 }}
          ports:
            - {name: http, containerPort: 8080, protocol: TCP}
          {{- include "nodemark.probes" . | nindent 10 }}
          resources:
            {{- toYaml $worker.resources | nindent 12 }}
          securityContext:
            # The kubelet's folder and the state folder belong to root.
            runAsUser: 0
            {{- if $gpus }}
            # NVML opens the GPUs' devices and shows MIG only to a privileged container, and sysfs
            # shows a vGPU only to CAP_SYS_ADMIN.
            privileged: true
            readOnlyRootFilesystem: true
            {{- else }}
            {{- include "nodemark.unprivileged" . | nindent 12 }}
            {{- end }}
            {{- with $worker.seLinuxOptions }}
            seLinuxOptions:
              {{- toYaml . | nindent 14 }}
            {{- end }}
          volumeMounts:
            - {name: token, mountPath: /var/run/secrets/nodemark, readOnly: true}
            - {name: ca, mountPath: /etc/nodemark/ca, readOnly: true}
            - {name: config, mountPath: /etc/nodemark/config, readOnly: true}
            - {name: state, mountPath: /var/lib/nodemark}
            {{- if $kubelet }}
            # The whole folder is mounted, since the kubelet may recreate device-plugins.
            - {name: kubelet, mountPath: /var/lib/kubelet, readOnly: {{ or $apart (not $serves) }}, mountPropagation: HostToContainer}
            {{- end }}
            {{- if $apart }}
            - {name: device-plugins, mountPath: /var/lib/kubelet-plugins}
            {{- end }}
            {{- if $gpus }}
            - {name: nvidia, mountPath: /etc/nodemark/nvidia, readOnly: true}
            # A driver may be anywhere on the host, and is mounted and unmounted while this pod runs.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            {{- if $serves }}
            # The host's /var/run is a link to /run.
            - {name: cdi, mountPath: /host/run/cdi}
            {{- end }}
            {{- else }}
            {{- range $name, $path := $sources }}
            - {name: {{ $name }}, mountPath: /host{{ $path }}, readOnly: true}
            {{- end }}
            {{- if and $fpgas $serves }}
            - {name: cdi, mountPath: /host/var/run/cdi}
            {{- end }}
            {{- end }}
      volumes:
        - name: token
          projected:
            sources:
              - serviceAccountToken: {audience: nodemark, path: token}
        # The master creates this ConfigMap, so on a first install this pod waits for the master.
        - {name: ca, configMap: {name: nodemark-ca}}
        - {name: config, configMap: {name: nodemark-worker}}
        - {name: state, hostPath: {path: /var/lib/nodemark, type: DirectoryOrCreate}}
        {{- if $kubelet }}
        - {name: kubelet, hostPath: {path: {{ quote $worker.kubeletDir }}, type: Directory}}
        {{- end }}
        {{- if $apart }}
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet, type: Directory}}
        {{- end }}
        {{- if $gpus }}
        {{- include "nodemark.nvidiaVolume" . | nindent 8 }}
        - {name: host, hostPath: {path: /}}
        {{- else }}
        {{- range $name, $path := $sources }}
        - {name: {{ $name }}, hostPath: {path: {{ $path }}{{ if eq $name "features" }}, type: DirectoryOrCreate{{ end }}}}
        {{- end }}
        {{- end }}
        {{- if and $serves (or $gpus $fpgas) }}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        {{- end }}
