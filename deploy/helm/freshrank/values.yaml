# Give one of models.s3.url and models.volume. Everything else has a default.
fullnameOverride: ""

image:
  repository: freshrank
  # By default the chart's appVersion, followed by -gpu if gpu.count is above 0.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Not used while autoscaling is on.
replicas: 2

models:
  # Any Kubernetes volume source, such as {persistentVolumeClaim: {claimName: models}}. Servers mount it read-only.
  volume: {}
  # The repository's folder inside that volume.
  path: ""
  s3:
    url: ""
    region: ""
    endpoint: ""
    # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Leave it out if the service account has a role.
    credentialsSecret: ""

# Model settings for every model, over each one's config.yaml: {shared_inputs: ["user_*"], precision: int8}.
modelSettings: {}

# Server flags, with underscores: {gateways: 4, poll_interval_s: 0.5}.
settings:
  host: 0.0.0.0
  log_format: json

# Your own Valkey or Redis, for models with the setting `table_tiers: remote`.
remote:
  # redis://HOST:PORT or rediss://HOST:PORT; for a cluster, any node. The servers get it as `remote_store`.
  url: ""
  # A Secret with the key `password`.
  passwordSecret: ""

# A pod of `freshrank sync` for each of these models: {ctr: {}}, or {ctr: {lagVersions: 8, extraArgs: []}}.
sync: {}

# A pod of `freshrank ingest` for each: {ctr: {brokers: "kafka:9092", topic: ctr-updates, propertiesSecret: "", extraArgs: []}}.
# The Secret has the key client.properties, and is mounted at /secrets/kafka.
ingest: {}

# The pods of sync and ingest. They write to the models' folders.
writers:
  # By default models.s3.credentialsSecret.
  s3CredentialsSecret: ""
  resources:
    requests: {cpu: 500m, memory: 4Gi}
    limits: {cpu: "2", memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

ports:
  http: 8000
  grpc: 8001
  admin: 8002

# How long a stopping pod keeps accepting requests, while Services and callers learn that it is going.
drainDelaySeconds: 10
# By default the drain delay and 35 s, which is also the least allowed.
terminationGracePeriodSeconds: null

probes:
  # How long the server may take to listen. Loading models comes after that, and only delays readiness.
  startupSeconds: 300
  # How long liveness may fail before a restart.
  livenessSeconds: 60

# The server counts its sessions from the CPU limit. Without one it would take every core of the node.
resources:
  requests: {cpu: "2", memory: 4Gi}
  limits: {cpu: "2", memory: 4Gi}

gpu:
  count: 0
  resourceName: nvidia.com/gpu

# The temporary folder, with the caches. A whole model passes through it.
scratch:
  size: 20Gi

# Disk for tables that do not fit in memory. It lives as long as the pod.
state:
  enabled: false
  size: 100Gi
  # With a class each pod gets a volume of its own. Without, it uses the node's disk.
  storageClassName: ""

# Each names a Secret with the key `token`.
auth:
  tokenSecret: ""
  adminTokenSecret: ""

tls:
  # A Secret with tls.crt and tls.key. It turns TLS on for all three ports.
  secret: ""
  # For mutual TLS: a Secret whose ca.crt must have signed each caller's certificate.
  clientCaSecret: ""
  # For mutual TLS: a Secret with such a tls.crt and its tls.key, which probes and Prometheus show.
  probeSecret: ""

service:
  type: ClusterIP
  annotations: {}

# Lets only `adminFrom` reach the admin port. The other two stay open.
networkPolicy:
  enabled: false
  adminFrom: []

disruptionBudget:
  enabled: true
  maxUnavailable: 1

rollout:
  maxSurge: 1
  maxUnavailable: 0
  progressDeadlineSeconds: 1800

# It scales to meet every target that is above 0.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  cpuUtilizationPercent: 60
  # How busy the sessions are, which also holds on a GPU. It needs prometheus-adapter, with ../prometheus-adapter.yaml.
  sessionUtilizationPercent: 0
  # A new replica has every table to load, so one is not given up quickly.
  scaleDownAfterSeconds: 600

# These two need the Prometheus Operator. Their labels are for its selectors.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
  # Under TLS, by default: ca.crt of tls.secret, and the name RELEASE.NAMESPACE.svc of the public Service.
  tlsConfig: {}
alerts:
  enabled: false
  labels: {}
  # By name: {FreshrankSlowRequests: {threshold: 0.05, for: 5m, severity: critical}, FreshrankModelStale: {enabled: false}}
  overrides: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

serviceAccount:
  create: true
  name: ""
  annotations: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
# By default replicas prefer different nodes.
topologySpreadConstraints: []
priorityClassName: ""
runtimeClassName: ""

extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
