{{/* Helm holds numbers as floats and would print 67108864 as 6.7108864e+07. JSON does not. */}}
{{- define "freshrank.text" -}}
{{- if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end -}}
{{- end }}

{{- define "freshrank.args" -}}
- serve
- {{ include "freshrank.repository" . | quote }}
{{- with .Values.remote.url }}
- {{ printf "--set=remote_store=%s" . | quote }}
{{- end }}
{{- range $name, $value := .Values.modelSettings }}
- {{ printf "--set=%s=%s" $name (include "freshrank.text" $value) | quote }}
{{- end }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{- define "freshrank.env" -}}
{{- with .Values -}}
{{- $flags := deepCopy .settings -}}
{{- $_ := set $flags "device" (empty .gpu.count | ternary "cpu" "cuda") -}}
{{- if not (hasKey $flags "strict_readiness") }}{{ $_ = set $flags "strict_readiness" true }}{{ end -}}
{{- $_ = set $flags "drain_delay_s" .drainDelaySeconds -}}
{{- range $name, $port := .ports }}{{ $_ = set $flags (printf "%s_port" $name) $port }}{{ end -}}
{{- if .state.enabled }}{{ $_ = set $flags "state_dir" "/state" }}{{ end -}}
{{- if .auth.tokenSecret }}{{ $_ = set $flags "token_file" "/secrets/token/token" }}{{ end -}}
{{- if .auth.adminTokenSecret }}{{ $_ = set $flags "admin_token_file" "/secrets/admin-token/token" }}{{ end -}}
{{- if .tls.secret }}{{ $_ = merge $flags (dict "tls_cert" "/secrets/tls/tls.crt" "tls_key" "/secrets/tls/tls.key") }}{{ end -}}
{{- if .tls.clientCaSecret }}{{ $_ = set $flags "tls_client_ca" "/secrets/client-ca/ca.crt" }}{{ end -}}
{{- range $name, $value := $flags }}
- {name: FRESHRANK_{{ upper $name }}, value: {{ include "freshrank.text" $value | quote }}}
{{- end }}
{{ include "freshrank.sharedEnv" $ }}
{{- end }}
{{- end }}

{{/* Takes `root`, `state` and `port`. A kubelet speaks TLS but has no certificate to show. */}}
{{- define "freshrank.probe" -}}
{{- $values := .root.Values -}}
{{- if $values.tls.clientCaSecret -}}
exec:
  command:
    - freshrank-probe
    - {{ .state }}
    - --port={{ get $values.ports .port }}
    - --cert=/secrets/probe/tls.crt
    - --key=/secrets/probe/tls.key
{{- else -}}
httpGet:
  path: /v2/health/{{ .state }}
  port: {{ .port }}
  scheme: {{ empty $values.tls.secret | ternary "HTTP" "HTTPS" }}
{{- end }}
timeoutSeconds: 5
{{- end }}

{{- define "freshrank.resources" -}}
{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- if .Values.gpu.count -}}
{{- $_ := set $resources "limits" (set ($resources.limits | default dict) .Values.gpu.resourceName .Values.gpu.count) -}}
{{- end -}}
{{ toYaml $resources }}
{{- end }}

{{/* The Secrets to mount, by folder, and the keys that are needed: an authority's Secret may hold its private key too. */}}
{{- define "freshrank.secrets" -}}
{{- with .Values.auth.tokenSecret }}
token: {name: {{ quote . }}, keys: [token]}
{{- end }}
{{- with .Values.auth.adminTokenSecret }}
admin-token: {name: {{ quote . }}, keys: [token]}
{{- end }}
{{- with .Values.tls.secret }}
tls: {name: {{ quote . }}, keys: [tls.crt, tls.key]}
{{- end }}
{{- with .Values.tls.clientCaSecret }}
client-ca: {name: {{ quote . }}, keys: [ca.crt]}
{{- end }}
{{- with .Values.tls.probeSecret }}
probe: {name: {{ quote . }}, keys: [tls.crt, tls.key]}
{{- end }}
{{- end }}
