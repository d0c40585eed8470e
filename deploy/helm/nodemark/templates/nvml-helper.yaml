{{- if .Values.nvidia.gpuOperator.enabled -}}
{{- $operator := .Values.nvidia.gpuOperator -}}
# This pod loads NVML in place of the worker, so the GPU Operator evicts it for a driver upgrade and
# leaves the worker running.
apiVersion: apps/v1
kind: DaemonSet
{{ include "nodemark.metadata" (list . "nodemark-nvml-helper" "nvml-helper") }}
spec:
  updateStrategy:
    {{- include "nodemark.workerUpdateStrategy" . | nindent 4 }}
  selector:
    matchLabels:
      {{- include "nodemark.selector" "nvml-helper" | nindent 6 }}
  template:
    {{- include "nodemark.podMetadata" (list . "nvml-helper" .Values.worker) | nindent 4 }}
    spec:
      serviceAccountName: nodemark-worker
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 10
      {{- include "nodemark.pod" (list . .Values.worker) | nindent 6 }}
      {{- include "nodemark.gpuPlacement" (list . (dict $operator.clientLabel "true")) | indent 6 }}
      containers:
        - name: nvml-helper
          args: [nvml-helper]
          {{- include "nodemark.container" . | nindent 10 }}
            - {name: NODEMARK_GPU_OPERATOR, value: "true"}
            - {name: NODEMARK_HOST_ROOT, value: /host}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources:
            {{- toYaml $operator.resources | nindent 12 }}
          # NVML opens the GPUs' devices and shows MIG only to a privileged container.
          securityContext: {runAsUser: 0, privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: socket, mountPath: /host/run/nodemark}
      volumes:
        - {name: host, hostPath: {path: /}}
        - {name: socket, hostPath: {path: /run/nodemark, type: DirectoryOrCreate}}
{{- end }}
