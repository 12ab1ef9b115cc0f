{{- define "freshrank.scrapeTls" -}}
serverName: {{ include "freshrank.name" . }}.{{ .Release.Namespace }}.svc
ca:
  secret: {name: {{ quote .Values.tls.secret }}, key: ca.crt}
{{- end -}}

{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "freshrank.metadata" (dict "root" . "labels" .Values.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "freshrank.selector" . | nindent 6 }}
      app.kubernetes.io/component: admin
  endpoints:
    - port: admin
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "freshrank.job" . | quote }}}
      {{- if .Values.tls.secret }}
      {{- $tls := deepCopy .Values.serviceMonitor.tlsConfig | default (include "freshrank.scrapeTls" . | fromYaml) }}
      {{- with .Values.tls.probeSecret }}
      {{- $tls = merge $tls (dict "cert" (dict "secret" (dict "name" . "key" "tls.crt")) "keySecret" (dict "name" . "key" "tls.key")) }}
      {{- end }}
      scheme: https
      tlsConfig:
        {{- toYaml $tls | nindent 8 }}
      {{- end }}
{{- end }}
