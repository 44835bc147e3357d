# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: a change of leader is quiet, and an outage is not
    interval: 1m
    input_series:
      - {series: 'berth_leader{job="berth",instance="a"}', values: 1x4 0x15}
      - {series: 'berth_leader{job="berth",instance="b"}', values: 0x4 1x4 0x10}
    promql_expr_test:
      - {expr: 'count(ALERTS)', eval_time: 7m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="BerthHasNoLeader"}', value: 1}]

  - name: each other alert fires on its own trouble, and not on the sound series beside it
    interval: 1m
    input_series:
      - {series: 'berth_leader{job="berth"}', values: 1x30}
      - {series: 'up{job="berth",instance="a"}', values: 1x30}
      - {series: 'up{job="berth",instance="b"}', values: 0x30}
      - {series: 'berth_ready{check="disk"}', values: 0x30}
      - {series: 'berth_ready{check="store"}', values: 1x30}
      - {series: 'berth_reloads_total', values: 0x24 1x5}
      - {series: 'berth_commit_seconds_bucket{le="0.25"}', values: 0+90x30}
      - {series: 'berth_commit_seconds_bucket{le="1.0"}', values: 0+100x30}
      - {series: 'berth_commit_seconds_bucket{le="+Inf"}', values: 0+100x30}
      - {series: 'berth_loop_lag_seconds_sum', values: 0+1x30}
      - {series: 'berth_node_loop_lag_seconds_sum{node="n1"}', values: 0+30x30}
      - {series: 'berth_disk_pressure{path="/data"}', values: 0x30}
      - {series: 'berth_node_disk_pressure{node="n1",path="/data"}', values: 1x30}
      - {series: 'process_open_fds{job="berth"}', values: 90x30}
      - {series: 'process_max_fds{job="berth"}', values: 100x30}
      - {series: 'berth_attempts_overdue', values: 1x30}
      - {series: 'berth_node_state{node="n1",state="unknown"}', values: 1x30}
      - {series: 'berth_node_state{node="n2",state="cordoned"}', values: 1x30}
      - {series: 'berth_attempts_ended_total{fault="platform",reason="HostError"}', values: 0+1x30}
      - {series: 'berth_attempts_ended_total{fault="workload",reason="Exited"}', values: 0+9x30}
      - {series: 'berth_snapshots_uncopied', values: 2x30}
      - {series: 'berth_wake_seconds_bucket{tier="fetched",le="2.5"}', values: 0+1x30}
      - {series: 'berth_wake_seconds_bucket{tier="fetched",le="5.0"}', values: 0+9x30}
      - {series: 'berth_wake_seconds_bucket{tier="fetched",le="+Inf"}', values: 0+9x30}
      - {series: 'berth_wake_seconds_bucket{tier="local",le="2.5"}', values: 0+9x30}
      - {series: 'berth_wake_seconds_bucket{tier="local",le="+Inf"}', values: 0+9x30}
      - {series: 'berth_router_refusals_total{status="503",reason="NoCapacity"}', values: 0+60x30}
      - {series: 'berth_router_refusals_total{status="404",reason="NotFound"}', values: 0+60x30}
      - {series: 'berth_workloads_failed_total{kind="Actor"}', values: 0x24 1x5}
      - {series: 'berth_workloads_failed_total{kind="Job"}', values: 0+1x30}
      - {series: 'berth_service_replicas{name="short"}', values: 3x30}
      - {series: 'berth_service_ready_replicas{name="short"}', values: 2x30}
      - {series: 'berth_service_replicas{name="whole"}', values: 3x30}
      - {series: 'berth_service_ready_replicas{name="whole"}', values: 3x30}
      - {series: 'berth_queue_oldest_seconds{queue="late"}', values: 3600+60x30}
      - {series: 'berth_queue_oldest_seconds{queue="brisk"}', values: 60x30}
      - {series: 'berth_stream_events_total{outcome="dropped"}', values: 0+1x30}
      - {series: 'berth_stream_events_total{outcome="received"}', values: 0+99x30}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 30m
        exp_samples: [{labels: '{}', value: 17}]
      - {expr: 'count(ALERTS)', eval_time: 30m, exp_samples: [{labels: '{}', value: 17}]}
