{{- $worker := .Values.worker -}}
{{- $topology := .Values.topology -}}
{{- $gpus := include "nodemark.gpus" . -}}
{{- $dra := include "nodemark.dra" . -}}
{{- $serves := and (not (empty $worker.plugins)) (not .Values.shadow) -}}
{{- $fpgas := has "fpga" $worker.plugins -}}
{{- $kubelet := or $worker.plugins $topology.enabled -}}
{{- /* Device plugins always register in /var/lib/kubelet, whatever the kubelet's --root-dir is. */ -}}
{{- $apart := and $serves (ne (clean $worker.kubeletDir) "/var/lib/kubelet") -}}
{{- /* The host paths that discovery reads, for a worker that does not mount the whole host. */ -}}
{{- $sources := dict "boot" "/boot" "lib" "/lib" "proc" "/proc" "sys" "/sys" "usr" "/usr" "os-release" "/etc/os-release" "features" "/etc/kubernetes/node-feature-discovery" -}}
{{- if has "volumes" $worker.plugins }}{{ $_ := set $sources "dev" "/dev" }}{{ end -}}
{{- $port := (include "nodemark.ports" . | fromYaml).worker -}}
{{- /* NFD's worker reads this folder of its container, so mounts that were made for it carry over. */ -}}
{{- $custom := "/etc/kubernetes/node-feature-discovery/custom.d" -}}
{{- $mountsCustom := false -}}
{{- range $worker.extraVolumeMounts }}{{ if eq (clean .mountPath) $custom }}{{ $mountsCustom = true }}{{ end }}{{ end -}}
{{- /*
A file:// URI names a file on the host. Unless a mount shows it already, its folder is mounted, since a
mount of the file itself would not follow a replacement.
*/ -}}
{{- $configUri := $topology.kubeletConfigUri -}}
{{- $configFolder := "" -}}
{{- if and $topology.enabled (hasPrefix "file:" $configUri) -}}
{{- $path := trimPrefix "file://" $configUri | clean -}}
{{- $kubeletDir := print (clean $worker.kubeletDir) "/" -}}
{{- if hasPrefix $kubeletDir $path -}}
{{- $path = print "/var/lib/kubelet/" (trimPrefix $kubeletDir $path) -}}
{{- else if regexMatch "^/(host|var/lib/kubelet)/" $path -}}
{{- else if $gpus -}}
{{- $path = print "/host" $path -}}
{{- else -}}
{{- $configFolder = dir $path -}}
{{- $path = print "/etc/nodemark/kubelet/" (base $path) -}}
{{- end -}}
{{- $configUri = print "file://" $path -}}
{{- end -}}
apiVersion: v1
kind: ConfigMap
{{ include "nodemark.metadata" (list . "nodemark-worker" "worker") }}
data:
  worker.yaml: |
    {{- toYaml ($worker.config | default dict) | nindent 4 }}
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
  {{- include "nodemark.fields" (dict "annotations" $worker.daemonsetAnnotations) | indent 2 }}
spec:
  {{- include "nodemark.revisionHistoryLimit" $worker | indent 2 }}
  updateStrategy:
    {{- include "nodemark.workerUpdateStrategy" . | nindent 4 }}
  selector:
    matchLabels:
      {{- include "nodemark.selector" "worker" | nindent 6 }}
  template:
    {{- include "nodemark.podMetadata" (list . "worker" $worker) | nindent 4 }}
    spec:
      serviceAccountName: nodemark-worker
      automountServiceAccountToken: {{ not (empty (or $dra (include "nodemark.configz" .))) }}
      {{- include "nodemark.pod" (list . $worker) | nindent 6 }}
      {{- include "nodemark.placement" $worker | indent 6 }}
      {{- include "nodemark.fields" (pick $worker "initContainers") | indent 6 }}
      containers:
        - name: worker
          args:
            - worker
            - --config=/etc/nodemark/config/worker.yaml
            - --http-listen=:{{ $port }}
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
            {{- with $configUri }}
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
            - {name: NODEMARK_EXTRA_CUSTOM_DIR, value: {{ $custom }}}
            # Where NVIDIA's runtime is the default, this keeps it from injecting the driver into
            # this pod.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- if $gpus }}
            {{- include "nodemark.nvidiaEnv" . | indent 12 }}
            {{- end }}
            {{- include "nodemark.env" $worker.env | indent 12 }}
            {{- include "nodemark.items" $worker.extraEnvs | indent 12 }}
          ports:
            - {name: http, containerPort: {{ $port }}, protocol: TCP}
          {{- include "nodemark.probes" $worker | nindent 10 }}
          resources:
            {{- toYaml $worker.resources | nindent 12 }}
          securityContext:
            {{- include "nodemark.workerSecurityContext" . | nindent 12 }}
          volumeMounts:
            - {name: token, mountPath: /var/run/secrets/nodemark, readOnly: true}
            - {name: ca, mountPath: /etc/nodemark/ca, readOnly: true}
            - {name: config, mountPath: /etc/nodemark/config, readOnly: true}
            - {name: state, mountPath: /var/lib/nodemark}
            {{- if not $mountsCustom }}
            - {name: nodemark-custom, mountPath: {{ $custom }}}
            {{- end }}
            {{- range $index, $name := $worker.customConfigMaps }}
            - {name: nodemark-custom-{{ $index }}, mountPath: {{ $custom }}/{{ $name }}, readOnly: true}
            {{- end }}
            {{- if $configFolder }}
            - {name: kubelet-config, mountPath: /etc/nodemark/kubelet, {{ include "nodemark.readOnly" . }}}
            {{- end }}
            {{- if $kubelet }}
            # The whole folder is mounted, since the kubelet may recreate device-plugins.
            - {name: kubelet, mountPath: /var/lib/kubelet, readOnly: {{ or (and $apart (not $dra)) (not $serves) }}, mountPropagation: HostToContainer}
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
            - {name: {{ $name }}, mountPath: /host{{ $path }}, {{ include "nodemark.readOnly" $ }}}
            {{- end }}
            {{- if and $fpgas $serves }}
            - {name: cdi, mountPath: /host/var/run/cdi}
            {{- end }}
            {{- end }}
            {{- include "nodemark.items" $worker.extraVolumeMounts | indent 12 }}
      volumes:
        - name: token
          projected:
            sources:
              - serviceAccountToken: {audience: nodemark, path: token}
        # The master creates this ConfigMap. It is optional, so that devices are served before any
        # master has run.
        - {name: ca, configMap: {name: nodemark-ca, optional: true}}
        - {name: config, configMap: {name: nodemark-worker}}
        - {name: state, hostPath: {path: /var/lib/nodemark, type: DirectoryOrCreate}}
        # This folder is there even when empty. If it were missing, the worker would take that for a
        # lost mount, and keep the labels of ConfigMaps that you have removed.
        - {name: nodemark-custom, emptyDir: {}}
        {{- range $index, $name := $worker.customConfigMaps }}
        - {name: nodemark-custom-{{ $index }}, configMap: {name: {{ quote $name }}}}
        {{- end }}
        {{- with $configFolder }}
        - {name: kubelet-config, hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}}
        {{- end }}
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
        {{- include "nodemark.items" $worker.extraVolumes | indent 8 }}
