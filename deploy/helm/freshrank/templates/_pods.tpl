{{/* What the servers' pods have in common with those of `sync` and `ingest`. */}}

{{- define "freshrank.repository" -}}
{{ .Values.models.s3.url | default (printf "/models/%s" (.Values.models.path | default "") | clean) }}
{{- end }}

{{- define "freshrank.podBasics" -}}
# Service links share the settings' prefix: a Service named freshrank-admin would set FRESHRANK_ADMIN_PORT.
enableServiceLinks: false
automountServiceAccountToken: false
serviceAccountName: {{ include "freshrank.serviceAccount" . | quote }}
securityContext:
  {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "freshrank.containerBasics" -}}
{{- $tag := .Values.image.tag | default (printf "%s%s" .Chart.AppVersion (empty .Values.gpu.count | ternary "" "-gpu")) -}}
image: {{ printf "%s:%s" .Values.image.repository $tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "freshrank.sharedEnv" -}}
- {name: TMPDIR, value: /tmp}
- {name: FRESHRANK_CACHE_DIR, value: /tmp/cache}
{{- with .Values.models.s3.region }}
- {name: AWS_REGION, value: {{ quote . }}}
{{- end }}
{{- with .Values.models.s3.endpoint }}
- {name: AWS_ENDPOINT_URL, value: {{ quote . }}}
{{- end }}
{{- with .Values.remote.passwordSecret }}
- name: FRESHRANK_REMOTE_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: password}
{{- end }}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "freshrank.sharedVolumes" -}}
- name: scratch
  emptyDir: {sizeLimit: {{ .Values.scratch.size }}}
{{- with .Values.models.volume }}
- name: models
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}
