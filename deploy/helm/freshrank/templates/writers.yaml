{{- /* One pod for each entry of `sync` and `ingest`. Its labels differ from the servers', so no Service selects it. */}}
{{- $root := . }}
{{- $values := .Values }}
{{- range $command := list "sync" "ingest" }}
{{- range $model, $job := get $values $command }}
{{- $folder := printf "%s/%s" (include "freshrank.repository" $root | trimSuffix "/") $model }}
{{- $slug := regexReplaceAll "[^a-z0-9]+" (lower $model) "-" | trunc 24 | trimAll "-" }}
{{- if ne $slug $model }}{{ $slug = printf "%s-%s" $slug (sha256sum $model | trunc 6) | trimPrefix "-" }}{{ end }}
{{- $selector := dict "app.kubernetes.io/name" (printf "%s-%s" $root.Chart.Name $command) "app.kubernetes.io/instance" $root.Release.Name "app.kubernetes.io/component" $slug }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "freshrank.metadata" (dict "root" $root "suffix" (printf "-%s-%s" $command $slug)) }}
spec:
  # A model has one writer of each kind, so the old pod ends before the new one starts.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (dict) $selector $values.podLabels | toYaml | nindent 8 }}
      {{- with $values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "freshrank.podBasics" $root | nindent 6 }}
      {{- range $field := list "affinity" "nodeSelector" "tolerations" }}
      {{- with get $values.writers $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: {{ $command }}
          {{- include "freshrank.containerBasics" $root | nindent 10 }}
          args:
            - {{ $command }}
            - {{ quote $folder }}
            {{- if eq $command "sync" }}
            - {{ printf "--to=%s" $values.remote.url | quote }}
            - --follow
            {{- if hasKey $job "lagVersions" }}
            - --lag-versions={{ int $job.lagVersions }}
            {{- end }}
            {{- else }}
            - {{ printf "--brokers=%s" $job.brokers | quote }}
            - {{ printf "--topic=%s" $job.topic | quote }}
            {{- if $job.propertiesSecret }}
            - --properties=/secrets/kafka/client.properties
            {{- end }}
            {{- end }}
            {{- range $job.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: FRESHRANK_DEVICE, value: cpu}
            {{- include "freshrank.sharedEnv" $root | nindent 12 }}
          {{- with $values.writers.s3CredentialsSecret | default $values.models.s3.credentialsSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          resources:
            {{- toYaml $values.writers.resources | nindent 12 }}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            {{- if $values.models.volume }}
            - {name: models, mountPath: /models}
            {{- end }}
            {{- if $job.propertiesSecret }}
            - {name: kafka, mountPath: /secrets/kafka, readOnly: true}
            {{- end }}
            {{- with $values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "freshrank.sharedVolumes" $root | nindent 8 }}
        {{- with $job.propertiesSecret }}
        - name: kafka
          secret: {secretName: {{ quote . }}}
        {{- end }}
{{- end }}
{{- end }}
