{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "freshrank.metadata" (dict "root" .) }}
spec:
  podSelector:
    matchLabels:
      {{- include "freshrank.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}, {port: grpc}]
    {{- /* An empty `from` would admit everybody. */}}
    {{- with .Values.networkPolicy.adminFrom }}
    - ports: [{port: admin}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
