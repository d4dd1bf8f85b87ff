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
{{- with .Values.mode }}
- --proxy-mode={{ . }}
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
