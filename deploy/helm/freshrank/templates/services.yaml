{{- define "freshrank.inferencePorts" -}}
{{- $plain := empty .Values.tls.secret -}}
selector:
  {{- include "freshrank.selector" . | nindent 2 }}
ports:
  - {name: http, port: {{ .Values.ports.http }}, targetPort: http, appProtocol: {{ $plain | ternary "http" "https" }}}
  - {name: grpc, port: {{ .Values.ports.grpc }}, targetPort: grpc, appProtocol: {{ $plain | ternary "grpc" "tls" }}}
{{- end -}}
apiVersion: v1
kind: Service
{{ include "freshrank.metadata" (dict "root" . "annotations" .Values.service.annotations) }}
spec:
  type: {{ .Values.service.type }}
  {{- include "freshrank.inferencePorts" . | nindent 2 }}
---
# An address for each ready pod, so that a gRPC client can spread its calls over them.
apiVersion: v1
kind: Service
{{ include "freshrank.metadata" (dict "root" . "suffix" "-headless") }}
spec:
  clusterIP: None
  {{- include "freshrank.inferencePorts" . | nindent 2 }}
---
apiVersion: v1
kind: Service
{{ include "freshrank.metadata" (dict "root" . "suffix" "-admin" "labels" (dict "app.kubernetes.io/component" "admin")) }}
spec:
  clusterIP: None
  # A pod that is not ready is the one to look at.
  publishNotReadyAddresses: true
  selector:
    {{- include "freshrank.selector" . | nindent 4 }}
  ports:
    - {name: admin, port: {{ .Values.ports.admin }}, targetPort: admin}
