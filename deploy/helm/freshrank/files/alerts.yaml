# A Prometheus rule file. The chart puts its own job in each selector, and a threshold in place of a rule's last number.
groups:
  - name: freshrank
    rules:
      - alert: FreshrankDown
        expr: max by (job) (up{job="freshrank"}) == 0 or absent(up{job="freshrank"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} can be scraped.
      - alert: FreshrankModelFailed
        expr: freshrank_model_state{job="freshrank",state="failed"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Model {{ $labels.model }} has no version to serve on {{ $labels.instance }}.
          description: /models on the admin port gives the reason.
      - alert: FreshrankRequestsFailing
        expr: >-
          sum by (job, model) (rate(freshrank_requests_total{job="freshrank",traffic="live",outcome=~"unavailable|deadline|internal"}[5m]))
          / sum by (job, model) (rate(freshrank_requests_total{job="freshrank",traffic="live"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} fail through no fault of the caller."
          description: freshrank_request_errors_total gives the causes.
      - alert: FreshrankSlowRequests
        expr: >-
          histogram_quantile(0.99, sum by (job, model, le)
          (rate(freshrank_request_duration_seconds_bucket{job="freshrank",traffic="live",stage="total"}[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The 99th percentile latency of {{ $labels.model }} is {{ $value | humanizeDuration }}.
          description: If the time is in the queue, add replicas.
      - alert: FreshrankSessionsBusy
        expr: >-
          sum by (job, instance) (avg by (job, instance, model)
          (rate(freshrank_session_busy_seconds_total{job="freshrank"}[5m]))) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The sessions of {{ $labels.instance }} are {{ $value | humanizePercentage }} busy.
          description: Add replicas. If the others are idle, callers are not spreading their connections.
      # A series begins with its first refusal, which increase() alone would miss.
      - alert: FreshrankVersionRefused
        expr: >-
          increase(freshrank_model_refusals_total{job="freshrank"}[15m]) > 0
          or (freshrank_model_refusals_total{job="freshrank"} unless freshrank_model_refusals_total{job="freshrank"} offset 15m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a version of {{ $labels.model }} ({{ $labels.cause }})."
          description: /models on the admin port gives the reason.
      # Against the past, since replicas are scraped at different moments of a stream of deltas.
      - alert: FreshrankReplicaBehind
        expr: >-
          freshrank_model_version{job="freshrank"}
          < on (job, model) group_left () max by (job, model) (freshrank_model_version{job="freshrank"} offset 5m)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves an older version of {{ $labels.model }} than another replica did 5 minutes ago."
      - alert: FreshrankModelStale
        expr: max by (job, model) (freshrank_model_version_age_seconds{job="freshrank"}) > 86400
        labels: {severity: info}
        annotations:
          summary: Model {{ $labels.model }} has had no new version for {{ $value | humanizeDuration }}.
          description: Check the trainer, and that the replicas can reach the repository.
      - alert: FreshrankNonFiniteScores
        expr: sum by (job, model, output) (increase(freshrank_non_finite_scores_total{job="freshrank"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Output {{ $labels.output }} of {{ $labels.model }} has NaN or infinite values.
          description: If it began with a version, use freshrank rollback.
      - alert: FreshrankGatewayRestarts
        expr: increase(freshrank_gateway_restarts_total{job="freshrank"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A gateway of {{ $labels.instance }} ended unasked.
          description: The log gives the signal. Signal 9 is usually a lack of memory.
      - alert: FreshrankRouteEditRefused
        expr: freshrank_route_edit_refused{job="freshrank"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not serve route {{ $labels.route }} as its file is written."
          description: /routes on the admin port gives the reason.
      - alert: FreshrankRouteModelNotReady
        expr: freshrank_route_arm_ready{job="freshrank"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} {{ $labels.model }} of route {{ $labels.route }} is not ready on {{ $labels.instance }}.
          description: An arm's share goes to the other arms. /routes on the admin port gives the reason.
      # Invalid requests count here, since a new model may refuse what the old one takes.
      - alert: FreshrankRouteModelFailing
        expr: >-
          1 - sum by (job, route, model, role) (rate(freshrank_route_requests_total{job="freshrank",outcome="ok"}[5m]))
          / sum by (job, route, model, role) (rate(freshrank_route_requests_total{job="freshrank"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of route {{ $labels.route }}'s requests to its {{ $labels.role }} {{ $labels.model }} fail."
          description: The status page gives the causes. To retreat, edit the route's file.
      - alert: FreshrankFeaturesRefused
        expr: >-
          increase(freshrank_feature_refusals_total{job="freshrank"}[15m]) > 0
          or (freshrank_feature_refusals_total{job="freshrank"} unless freshrank_feature_refusals_total{job="freshrank"} offset 15m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a version of {{ $labels.model }}'s features for {{ $labels.key }} ({{ $labels.cause }})."
          description: /models on the admin port gives the reason.
      - alert: FreshrankFeaturesStale
        expr: time() - min by (job, model, key) (freshrank_feature_served_timestamp_seconds{job="freshrank"}) > 86400
        labels: {severity: info}
        annotations:
          summary: The features of {{ $labels.model }} for {{ $labels.key }} have not changed for {{ $value | humanizeDuration }}.
          description: Check the job that publishes them.
      - alert: FreshrankPredictionLogDropping
        expr: sum by (job, model, cause) (increase(freshrank_prediction_log_dropped_rows_total{job="freshrank"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The prediction log of {{ $labels.model }} is dropping rows ({{ $labels.cause }}).
          description: Check the log's disk or bucket. If the queue is full, lower prediction_log_sample.
