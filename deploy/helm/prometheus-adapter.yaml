# Values for the prometheus-adapter chart. They provide the metric behind autoscaling.sessionUtilizationPercent.
rules:
  custom:
    - seriesQuery: freshrank_session_busy_seconds_total{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        as: freshrank_session_utilization
      # A pod's models share its cores, so their shares add up.
      metricsQuery: >-
        sum by (<<.GroupBy>>) (avg by (<<.GroupBy>>, model)
        (rate(freshrank_session_busy_seconds_total{<<.LabelMatchers>>}[1m])))
