{{- /* In shadow mode, NVIDIA's daemons have the GPUs. */ -}}
{{- if and .Values.nvidia.mps.enabled (not .Values.shadow) -}}
{{- $mps := .Values.nvidia.mps -}}
{{- $labels := dict "nvidia.com/mps.capable" "true" -}}
{{- with .Values.nvidia.gpuOperator }}{{ if .enabled }}{{ $_ := set $labels .clientLabel "true" }}{{ end }}{{ end -}}
apiVersion: apps/v1
kind: DaemonSet
{{ include "nodemark.metadata" (list . "nodemark-mps" "mps") }}
spec:
  # MPS clients fail when their daemon stops, so an upgrade waits until you drain the node and
  # delete this pod.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      {{- include "nodemark.selector" "mps" | nindent 6 }}
  template:
    {{- include "nodemark.podMetadata" (list . "mps" .Values.worker) | nindent 4 }}
    spec:
      serviceAccountName: nodemark-worker
      automountServiceAccountToken: false
      # The daemon knows its clients by their process IDs.
      hostPID: true
      {{- with $mps.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- include "nodemark.pod" (list . .Values.worker) | nindent 6 }}
      {{- include "nodemark.gpuPlacement" (list . $labels) | indent 6 }}
      containers:
        - name: mps
          args: [mps]
          {{- include "nodemark.container" . | nindent 10 }}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODEMARK_HOST_ROOT, value: /host}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- include "nodemark.nvidiaEnv" . | indent 12 }}
          resources:
            {{- toYaml $mps.resources | nindent 12 }}
          # The container mounts a tmpfs for the clients, and sets the GPUs' compute mode.
          securityContext: {runAsUser: 0, privileged: true}
          volumeMounts:
            - {name: mps, mountPath: {{ print "/host" $mps.root | quote }}, mountPropagation: Bidirectional}
            - {name: shm, mountPath: /dev/shm, mountPropagation: HostToContainer}
            - {name: state, mountPath: /host/var/lib/nodemark, {{ include "nodemark.readOnly" . }}}
            - {name: sys, mountPath: /host/sys, {{ include "nodemark.readOnly" . }}}
            - {name: nvidia, mountPath: /etc/nodemark/nvidia, readOnly: true}
      volumes:
        - {name: mps, hostPath: {path: {{ quote $mps.root }}, type: DirectoryOrCreate}}
        - {name: shm, hostPath: {path: {{ print $mps.root "/shm" | quote }}, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/nodemark, type: DirectoryOrCreate}}
        - {name: sys, hostPath: {path: /sys}}
        {{- include "nodemark.nvidiaVolume" . | nindent 8 }}
{{- end }}
