# Prometheus alert rules for gpud. Name this file in rule_files, and call the scrape job "gpud".
groups:
  - name: gpud
    rules:
      - alert: GpudDown
        expr: up{job="gpud"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "gpud at {{ $labels.instance }} does not answer."

      - alert: GpudOnCpu
        expr: gpud_info{device="cpu"} == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "gpud at {{ $labels.instance }} runs on the CPU. Its log says why."

      - alert: GpudLostItsDevice
        expr: increase(gpud_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "gpud at {{ $labels.instance }} lost its device, and started afresh."

      - alert: GpudRequestsFail
        expr: >-
          sum by (instance, model) (rate(gpud_requests_total{outcome=~"internal|no_memory"}[5m]))
          / sum by (instance, model) (rate(gpud_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail at
            {{ $labels.instance }}, from a fault or for want of memory.

      - alert: GpudOverloaded
        expr: >-
          sum by (instance) (rate(gpud_requests_total{outcome=~"busy|timeout"}[5m]))
          / sum by (instance) (rate(gpud_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the requests at {{ $labels.instance }} are refused
            as busy, or time out.

      - alert: GpudQueueIsSlow
        expr: >-
          histogram_quantile(0.99,
          sum by (instance, model, le) (rate(gpud_queue_duration_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            One request in 100 for {{ $labels.model }} waits {{ $value | humanizeDuration }} at
            {{ $labels.instance }}.

      - alert: GpudPoolIsNearlyFull
        expr: gpud_pool_used_bytes / gpud_pool_limit_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The memory pool at {{ $labels.instance }} is {{ $value | humanizePercentage }} full.

      - alert: GpudDeviceIsHot
        expr: gpud_device_temperature_celsius > 85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The GPU at {{ $labels.instance }} is at {{ $value }} °C."
