{{- /* Values that are each valid, but make no sense together. */}}
{{- with .Values }}
{{- if and .shadow .pruneOnUninstall }}
{{- fail "pruneOnUninstall cannot go with shadow: it would remove the labels that NFD keeps" }}
{{- end }}
{{- if and .shadow .fpga.webhook.enabled }}
{{- fail "fpga.webhook.enabled cannot go with shadow: the webhook changes pods" }}
{{- end }}
{{- $dra := include "nodemark.dra" $ }}
{{- if and (or $dra .nvidia.mps.enabled .nvidia.gpuOperator.enabled) (not (include "nodemark.gpus" $)) }}
{{- fail "nvidia.dra.enabled, nvidia.mps.enabled and nvidia.gpuOperator.enabled need nvidia in worker.plugins" }}
{{- end }}
{{- if and $dra (semverCompare "<1.34.2-0" $.Capabilities.KubeVersion.Version) }}
{{- fail "nvidia.dra.enabled needs Kubernetes 1.34.2: earlier kubelets hang on a driver that has been idle. With helm template, give --kube-version" }}
{{- end }}
{{- range $config := append (values .nvidia.namedConfigs) .nvidia.config }}
{{- if kindIs "string" $config }}{{ $config = fromYaml $config }}{{ end }}
{{- if and (not $dra) (kindIs "map" $config.flags) (eq (toString $config.flags.dra) "true") }}
{{- fail "an NVIDIA config has flags.dra, so set nvidia.dra.enabled: without it, its nodes would offer no GPU" }}
{{- end }}
{{- end }}
{{- if and .nvidia.existingConfigMap (or .nvidia.namedConfigs (omit .nvidia.config "version")) }}
{{- fail "nvidia.existingConfigMap takes the place of nvidia.config and nvidia.namedConfigs: set one or the other" }}
{{- end }}
{{- $default := .nvidia.defaultConfig | default "default" }}
{{- if not (or .nvidia.existingConfigMap (eq $default "default") (hasKey .nvidia.namedConfigs $default)) }}
{{- fail (printf "nvidia.defaultConfig is %q, which is not in nvidia.namedConfigs" $default) }}
{{- end }}
{{- if or (regexMatch "(^| )--instance" (join " " .master.extraArgs)) (hasKey .master.env "NODEMARK_INSTANCE") }}
{{- fail "set instance as a value of its own, so that the prune hook has it too" }}
{{- end }}
{{- /* `lookup` finds nothing on a first install, or under `helm template`. A shadow owns nothing. */}}
{{- range dig "spec" "template" "spec" "containers" list (lookup "apps/v1" "Deployment" $.Release.Namespace "nodemark-master") }}
{{- if and (eq .name "master") (not (has "--shadow" .args)) }}
{{- $installed := "" }}
{{- range .args }}{{ if hasPrefix "--instance=" . }}{{ $installed = trimPrefix "--instance=" . }}{{ end }}{{ end }}
{{- $wanted := $.Values.instance | default "" }}
{{- if ne $installed $wanted }}
{{- fail (printf "instance cannot change from %q to %q: nothing would update or remove what is on the Nodes under the old name. Keep it, or uninstall, run nodemark prune for the old name, and install again" $installed $wanted) }}
{{- end }}
{{- end }}
{{- end }}
{{- $context := include "nodemark.workerSecurityContext" $ | fromYaml }}
{{- if and (or $context.runAsNonRoot (.worker.podSecurityContext).runAsNonRoot) (not $context.runAsUser) }}
{{- fail "the worker runs as root, which owns its folders on the host: remove runAsNonRoot from worker.securityContext and worker.podSecurityContext" }}
{{- end }}
{{- if and $context.privileged (eq (toString $context.allowPrivilegeEscalation) "false") }}
{{- fail "the worker is privileged, as nvidia in worker.plugins needs: remove worker.securityContext.allowPrivilegeEscalation" }}
{{- end }}
{{- $ports := include "nodemark.ports" $ | fromYaml }}
{{- $used := list $ports.grpc $ports.master }}
{{- if .fpga.webhook.enabled }}{{ $used = append $used $ports.webhook }}{{ end }}
{{- if and .master.hostNetwork .worker.hostNetwork }}{{ $used = append $used $ports.worker }}{{ end }}
{{- if ne (len $used) (len (uniq $used)) }}
{{- fail "master.port, master.grpcPort, fpga.webhook.port and, if both pods have hostNetwork, worker.port must all differ" }}
{{- end }}
{{- if and .master.hostNetwork (eq (toString .master.hostUsers) "false") }}
{{- fail "master.hostUsers: false cannot go with master.hostNetwork" }}
{{- end }}
{{- if hasKey (.master.config | default dict) "nfdApiParallelism" }}
{{- fail "master.config.nfdApiParallelism would be ignored: set parallelism" }}
{{- end }}
{{- end }}
