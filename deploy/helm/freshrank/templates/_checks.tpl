{{/* The drain, then 20 s for requests in flight, then time for the processes to end. */}}
{{- define "freshrank.leastGrace" -}}
{{ add (ceil .Values.drainDelaySeconds | int) 35 }}
{{- end }}

{{/* Rules between values, which the schema could not explain. */}}
{{- define "freshrank.check" -}}
{{- $least := include "freshrank.leastGrace" . | int -}}
{{- with .Values -}}
{{- if eq (empty .models.volume) (empty .models.s3.url) -}}
  {{- fail "set exactly one of models.s3.url and models.volume, such as models.volume.persistentVolumeClaim.claimName" -}}
{{- end -}}
{{- if and .models.path .models.s3.url -}}
  {{- fail "models.path is a folder of models.volume; with S3, put the prefix in models.s3.url" -}}
{{- end -}}
{{- if and (or .sync .remote.passwordSecret) (not .remote.url) -}}
  {{- fail "sync and remote.passwordSecret need remote.url, such as redis://valkey:6379" -}}
{{- end -}}
{{- if regexMatch "://[^/]*:[^/]*@" .remote.url -}}
  {{- fail "remote.url holds a password, which anyone who lists pods could read; use remote.passwordSecret" -}}
{{- end -}}
{{- if and .tls.clientCaSecret (not .tls.secret) -}}
  {{- fail "tls.clientCaSecret needs tls.secret, the server's own certificate" -}}
{{- end -}}
{{- if ne (empty .tls.clientCaSecret) (empty .tls.probeSecret) -}}
  {{- fail "set tls.clientCaSecret and tls.probeSecret together: under mutual TLS, probes need a certificate too" -}}
{{- end -}}
{{- if and .terminationGracePeriodSeconds (lt (int .terminationGracePeriodSeconds) $least) -}}
  {{- fail (printf "terminationGracePeriodSeconds is %v, which would cut requests off; make it at least %d or lower drainDelaySeconds" .terminationGracePeriodSeconds $least) -}}
{{- end -}}
{{- if ne 3 (list (int .ports.http) (int .ports.grpc) (int .ports.admin) | uniq | len) -}}
  {{- fail "ports.http, ports.grpc and ports.admin must differ" -}}
{{- end -}}
{{- if and .alerts.enabled (not .serviceMonitor.enabled) -}}
  {{- fail "alerts.enabled needs serviceMonitor.enabled, which gives the metrics the job label that the rules select" -}}
{{- end -}}
{{- with .autoscaling -}}
  {{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) -}}
    {{- fail (printf "autoscaling.minReplicas is %v, above maxReplicas, %v" .minReplicas .maxReplicas) -}}
  {{- end -}}
  {{- if and .enabled (not (or .cpuUtilizationPercent .sessionUtilizationPercent)) -}}
    {{- fail "autoscaling needs a target: set cpuUtilizationPercent or sessionUtilizationPercent" -}}
  {{- end -}}
{{- end -}}
{{- end -}}
{{- end }}
