{{- include "freshrank.check" . -}}
{{- $secrets := include "freshrank.secrets" . | fromYaml -}}
apiVersion: apps/v1
kind: Deployment
{{ include "freshrank.metadata" (dict "root" .) }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ int .Values.rollout.progressDeadlineSeconds }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ .Values.rollout.maxSurge }}
      maxUnavailable: {{ .Values.rollout.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "freshrank.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "freshrank.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "freshrank.podBasics" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds | default (include "freshrank.leastGrace" .) | int }}
      {{- range $field := list "affinity" "nodeSelector" "priorityClassName" "runtimeClassName" "tolerations" "topologySpreadConstraints" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if not .Values.topologySpreadConstraints }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "freshrank.selector" . | nindent 14 }}
      {{- end }}
      containers:
        - name: freshrank
          {{- include "freshrank.containerBasics" . | nindent 10 }}
          args:
            {{- include "freshrank.args" . | nindent 12 }}
          env:
            {{- include "freshrank.env" . | nindent 12 }}
          {{- with .Values.models.s3.credentialsSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            {{- range $name, $port := .Values.ports }}
            - {name: {{ $name }}, containerPort: {{ $port }}}
            {{- end }}
          # The admin port opens before the gateways have started, so the start is judged on the HTTP port.
          # After that, probes use the admin port, which callers cannot fill.
          startupProbe:
            {{- include "freshrank.probe" (dict "root" . "state" "live" "port" "http") | nindent 12 }}
            periodSeconds: 2
            failureThreshold: {{ div (add1 .Values.probes.startupSeconds) 2 }}
          readinessProbe:
            {{- include "freshrank.probe" (dict "root" . "state" "ready" "port" "admin") | nindent 12 }}
            periodSeconds: 5
            failureThreshold: 2
          livenessProbe:
            {{- include "freshrank.probe" (dict "root" . "state" "live" "port" "admin") | nindent 12 }}
            periodSeconds: 10
            failureThreshold: {{ div (add .Values.probes.livenessSeconds 9) 10 }}
          resources:
            {{- include "freshrank.resources" . | nindent 12 }}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            {{- if .Values.models.volume }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- if .Values.state.enabled }}
            - {name: state, mountPath: /state}
            {{- end }}
            {{- range $folder, $_ := $secrets }}
            - {name: {{ $folder }}, mountPath: /secrets/{{ $folder }}, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "freshrank.sharedVolumes" . | nindent 8 }}
        {{- if .Values.state.enabled }}
        - name: state
          {{- with .Values.state.storageClassName }}
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                storageClassName: {{ quote . }}
                resources:
                  requests: {storage: {{ $.Values.state.size }}}
          {{- else }}
          emptyDir: {sizeLimit: {{ .Values.state.size }}}
          {{- end }}
        {{- end }}
        {{- range $folder, $secret := $secrets }}
        - name: {{ $folder }}
          secret:
            secretName: {{ quote $secret.name }}
            items:
              {{- range $secret.keys }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
        {{- end }}
