{{- if .Values.alerts.enabled }}
{{- $job := printf "job=%q" (include "freshrank.job" .) }}
{{- $group := first (.Files.Get "files/alerts.yaml" | replace "job=\"freshrank\"" $job | fromYaml).groups }}
{{- $rules := list }}
{{- range $rule := $group.rules }}
  {{- $change := get $.Values.alerts.overrides $rule.alert | default dict }}
  {{- if hasKey $change "threshold" }}
    {{- $_ := set $rule "expr" (regexReplaceAll "[0-9.]+$" $rule.expr (toJson $change.threshold)) }}
  {{- end }}
  {{- with $change.for }}{{ $_ := set $rule "for" . }}{{ end }}
  {{- with $change.severity }}{{ $_ := set $rule.labels "severity" . }}{{ end }}
  {{- if dig "enabled" true $change }}{{ $rules = append $rules $rule }}{{ end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "freshrank.metadata" (dict "root" . "labels" .Values.alerts.labels) }}
spec:
  groups:
    - name: {{ $group.name }}
      rules:
        {{- toYaml $rules | nindent 8 }}
{{- end }}
