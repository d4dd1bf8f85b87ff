{{/*
The labels that select the pods. A DaemonSet's selector cannot change, so a
release named "sluice" keeps the one that cluster/standalone has always had.
*/}}
{{- define "sluice.labels" -}}
app.kubernetes.io/name: sluice
{{- if ne .Release.Name "sluice" }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}
{{- end }}

{{/* What both containers have in common, up to their flags. */}}
{{- define "sluice.program" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default (replace "+" "_" .Chart.AppVersion)) }}
{{- with .Values.image.pullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
command: [/usr/local/bin/sluice]
{{- end }}

{{/* The flags and variables that also decide which sysctls are set. */}}
{{- define "sluice.args" -}}
{{- if .Values.config }}
- --config=/etc/sluice/config.yaml
{{- else if .Values.mode }}
- --proxy-mode={{ .Values.mode }}
{{- end }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{- define "sluice.env" -}}
{{- if ne .Values.dataplane "auto" }}
- name: SLUICE_DATAPLANE
  value: {{ .Values.dataplane }}
{{- end }}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* A setting of the cluster. It takes the root, the ConfigMap's key and the value. */}}
{{- define "sluice.setting" -}}
{{- with (index . 0).Values.existingConfigMap -}}
valueFrom:
  configMapKeyRef: {name: {{ . }}, key: {{ index $ 1 }}}
{{- else -}}
value: {{ index . 2 | quote }}
{{- end }}
{{- end }}

{{/*
The KubeProxyConfiguration. Sluice ignores most flags beside a file, so the
values that would be flags go into it.
*/}}
{{- define "sluice.config" -}}
{{- $config := .Values.config }}
{{- if kindIs "string" $config }}
{{- $config = fromYaml $config }}
{{- with $config.Error }}{{ fail (print "config is no KubeProxyConfiguration: " .) }}{{ end }}
{{- end }}
{{- $config = merge (deepCopy $config) (dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration") }}
{{- if ne $config.kind "KubeProxyConfiguration" }}
{{- fail (print "config must be a KubeProxyConfiguration, not a " $config.kind) }}
{{- end }}
{{- range $key := list "mode" "clusterCIDR" }}
{{- with $value := get $.Values $key }}
{{- if ne (get $config $key | default $value) $value }}
{{- fail (printf "%s and config.%s differ: set one of them" $key $key) }}
{{- end }}
{{- $_ := set $config $key $value }}
{{- end }}
{{- end }}
{{- $_ := set $config "oomScoreAdj" ($config.oomScoreAdj | default -997) }}
{{- if .Values.monitoring.podMonitor.enabled }}
{{- $_ := set $config "metricsBindAddress" "0.0.0.0:10249" }}
{{- end }}
{{- /* The pod has no kubeconfig file: it uses its service account. */}}
{{- with $config.clientConnection }}{{ $_ := unset . "kubeconfig" }}{{ end }}
{{- toYaml $config }}
{{- end }}

{{/* Where the kubelet finds the health server, as the rest of a flow mapping. */}}
{{- define "sluice.health" -}}
{{- $address := "" }}
{{- if .Values.config }}
{{- $address = (include "sluice.config" . | fromYaml).healthzBindAddress | default "" }}
{{- end }}
{{- $port := regexFind "^(\\[.*\\]|[^:]*):[0-9]+$" $address | regexFind ":[0-9]+$" }}
{{- $host := trimSuffix $port $address | trimAll "[]" }}
{{- if not (has $host (list "" "0.0.0.0" "::")) }}host: {{ quote $host }}, {{ end -}}
port: {{ trimPrefix ":" $port | default "10256" }}
{{- end }}
