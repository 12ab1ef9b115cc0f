{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
{{ include "freshrank.metadata" (dict "root" . "suffix" "-dashboard" "labels" .Values.dashboard.labels) }}
data:
  freshrank.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
