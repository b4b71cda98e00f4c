# For a scrape job named edgespec, such as the one in prometheus.yml.
groups:
  - name: edgespec
    rules:
      - record: instance:edgespec_decode_tokens_per_second:rate1h
        # Only of boards that have decoded for a minute, since a few answers say little.
        expr: |
          increase(edgespec_new_tokens_total[1h])
            / (increase(edgespec_decode_seconds_total[1h]) > 60)
            * on (job, instance) group_left (model, module, power_mode) edgespec_info

      - alert: EdgespecDown
        # One alert for both, since a service that keeps crashing alternates between them.
        expr: up{job="edgespec"} unless on (job, instance) edgespec_ready == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} is unreachable, or its model is not loaded."
          description: See `edgespec service status` there, and check the scrape job's key.

      - alert: EdgespecHot
        expr: max by (job, instance) (edgespec_temperature_celsius) > 90
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} is at {{ $value | printf "%.0f" }} °C.'
          description: Check its fan and vents, or set max_celsius.

      - alert: EdgespecThrottled
        expr: avg_over_time(edgespec_throttled[10m]) > 0.5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Heat or power is holding the clocks of {{ $labels.instance }} down."
          description: Check its cooling and its power supply.

      - alert: EdgespecSlowerThanPeers
        # Peers have the same model, module and power mode. The backend may differ, since a
        # fallback to a slower one is what this should find. A median needs three.
        expr: |
          instance:edgespec_decode_tokens_per_second:rate1h
            / on (job, model, module, power_mode) group_left ()
          (
            quantile by (job, model, module, power_mode) (0.5, instance:edgespec_decode_tokens_per_second:rate1h)
              and count by (job, model, module, power_mode) (instance:edgespec_decode_tokens_per_second:rate1h) >= 3
          ) < 0.7
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} decodes at {{ $value | humanizePercentage }} of its peers' speed."
          description: See its /health, and `edgespec doctor` there.
