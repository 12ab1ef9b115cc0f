{{- with .Values.autoscaling }}
{{- if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "freshrank.metadata" (dict "root" $) }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "freshrank.name" $ }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: {{ .scaleDownAfterSeconds }}
  metrics:
    {{- with .cpuUtilizationPercent }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ . }}}
    {{- end }}
    {{- with .sessionUtilizationPercent }}
    - type: Pods
      pods:
        metric: {name: freshrank_session_utilization}
        target: {type: AverageValue, averageValue: {{ mul . 10 }}m}
    {{- end }}
{{- end }}
{{- end }}
