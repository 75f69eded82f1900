rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'fleet_metrics_cache_entries', values: 1x40}
      - {series: 'fleet_metrics_member_up{member="a"}', values: 1x40}
      - {series: 'fleet_metrics_member_up{member="b"}', values: 1x9 0x30}
      - {series: 'fleet_metrics_inventory_up{inventory="karmada"}', values: 1x40}
      - {series: 'fleet_metrics_refused_answers_total{route="custom"}', values: 0x10 1+4x29}
      - {series: 'fleet_metrics_estimated_answers_total', values: 0x10 1+4x29}
      - {series: 'fleet_metrics_checkpoint_failing', values: 0x9 1x30}
      - {series: 'fleet_metrics_config_refused', values: 0x9 1x30}
      - {series: 'fleet_metrics_certificate_expiry_timestamp_seconds', values: 1815000x40}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="FleetMetricsMemberFailing"}', value: 1}
          - {labels: '{alertname="FleetMetricsRefusingAnswers"}', value: 1}
          - {labels: '{alertname="FleetMetricsEstimating"}', value: 1}
          - {labels: '{alertname="FleetMetricsCheckpointFailing"}', value: 1}
          - {labels: '{alertname="FleetMetricsConfigRefused"}', value: 1}
          - {labels: '{alertname="FleetMetricsCertificateExpiring"}', value: 1}
