apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: freshrank
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8002"
  supportedModelFormats:
    - name: onnx
      version: "1"
      autoSelect: false
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: freshrank:0.1.0
      # The ports are flags, which win over the environment. A runtime cannot turn service links off,
      # and a Service named freshrank-admin would set FRESHRANK_ADMIN_PORT to a URL.
      args:
        - serve
        - /mnt/models
        - --http-port=8080
        - --grpc-port=9000
        - --admin-port=8002
        - --drain-delay-s=5
        - --log-format=json
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 5
      livenessProbe:
        # Knative would point an HTTP probe at the serving port, which may be gRPC's.
        exec: {command: [freshrank-probe, live, --port=8080]}
        initialDelaySeconds: 60
        timeoutSeconds: 5
        failureThreshold: 6
      resources:
        requests: {cpu: "2", memory: 4Gi}
        limits: {cpu: "2", memory: 4Gi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - name: tmp
      emptyDir: {}
