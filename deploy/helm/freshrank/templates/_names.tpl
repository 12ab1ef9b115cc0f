{{/* 54 characters leave room for "-headless" in a DNS label. */}}
{{- define "freshrank.name" -}}
{{- $usual := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- .Values.fullnameOverride | default $usual | replace "." "-" | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "freshrank.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "freshrank.labels" -}}
{{ include "freshrank.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes `root`, and optionally `suffix`, `labels` and `annotations`. */}}
{{- define "freshrank.metadata" -}}
metadata:
  name: {{ include "freshrank.name" .root }}{{ .suffix | default "" }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels:
    {{- merge (include "freshrank.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 4 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- define "freshrank.serviceAccount" -}}
{{- $account := .Values.serviceAccount -}}
{{- $account.name | default ($account.create | ternary (include "freshrank.name" .) "default") -}}
{{- end }}

{{/* The `job` label of this release's metrics, which no other release in the cluster has. */}}
{{- define "freshrank.job" -}}
{{ .Release.Namespace }}/{{ include "freshrank.name" . }}
{{- end }}
