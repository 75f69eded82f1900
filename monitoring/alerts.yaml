groups:
  - name: fleet-metrics
    rules:
      - alert: FleetMetricsAbsent
        expr: absent(fleet_metrics_cache_entries)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No fleet-metrics replica is being scraped.
      - alert: FleetMetricsRefusingAnswers
        expr: sum by (route) (rate(fleet_metrics_refused_answers_total[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Autoscalers get errors for {{ $labels.route }} metrics, because members are failing.
      - alert: FleetMetricsEstimating
        expr: sum(rate(fleet_metrics_estimated_answers_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Autoscalers scale on estimates; `fleet-metrics autoscalers -A` says which and why.
      - alert: FleetMetricsCheckpointFailing
        expr: max(fleet_metrics_checkpoint_failing) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A new replica could not estimate a failing member; `fleet-metrics status` says why.
      - alert: FleetMetricsConfigRefused
        expr: max(fleet_metrics_config_refused) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The config file was refused, so a new pod would not start; `fleet-metrics status` says why.
      - alert: FleetMetricsPartialAnswers
        expr: sum by (route) (rate(fleet_metrics_partial_answers_total[5m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Answers about {{ $labels.route }} metrics are partial or stale.
      - alert: FleetMetricsMemberFailing
        expr: min by (member) (fleet_metrics_member_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Member {{ $labels.member }} is failing; `fleet-metrics clusters` says why.
      - alert: FleetMetricsInventoryUnreadable
        expr: min by (inventory) (fleet_metrics_inventory_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Changes to the {{ $labels.inventory }} inventory are not being seen.
      - alert: FleetMetricsCertificateExpiring
        expr: min(fleet_metrics_certificate_expiry_timestamp_seconds) - time() < 21 * 86400
        labels: {severity: warning}
        annotations:
          summary: The serving certificate expires within three weeks; `fleet-metrics enable` renews it.
