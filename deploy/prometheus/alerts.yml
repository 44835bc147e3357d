# Examples, for one cluster that is scraped as the job "berth". Set the thresholds to suit your work.
groups:
  - name: berth-servers
    rules:
      - alert: BerthHasNoLeader
        expr: absent(berth_leader{job="berth"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No server leads. Tasks run on, but actors are frozen and nothing starts. Look at the database.
      - alert: BerthServerDown
        expr: up{job="berth"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
      - alert: BerthServerNotReady
        expr: berth_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails the check {{ $labels.check }}."
      - alert: BerthCommitsFail
        expr: increase(berth_reloads_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has had to read its state again. Its log says why."
      - alert: BerthCommitsSlow
        expr: histogram_quantile(0.99, rate(berth_commit_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Commits are slow, and every wake from a snapshot waits for one.
      - alert: BerthEventLoopBehind
        expr: rate(berth_loop_lag_seconds_sum[5m]) > 0.25 or rate(berth_node_loop_lag_seconds_sum[5m]) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.node $labels.instance }} is behind for over a quarter of the time. Give it more CPU."
      - alert: BerthDiskLow
        expr: berth_disk_pressure == 1 or berth_node_disk_pressure == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.node $labels.instance }} is running out of disk at {{ $labels.path }}."
      - alert: BerthRunsOutOfFiles
        expr: process_open_fds{job="berth"} / process_max_fds > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has used most of its file descriptors."

  - name: berth-cluster
    rules:
      - alert: BerthAttemptsOverdue
        expr: berth_attempts_overdue > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Attempts are past their deadlines. Run `berth check`.
      - alert: BerthNodeUnknown
        expr: berth_node_state{state="unknown"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} is silent."
      - alert: BerthPlatformFaults
        expr: sum by (reason) (increase(berth_attempts_ended_total{fault="platform"}[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "Attempts keep ending with {{ $labels.reason }}, through no fault of their own."
      - alert: BerthSnapshotsUncopied
        expr: min_over_time(berth_snapshots_uncopied[15m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Snapshots stay on one node alone, and would be lost with it. See `berth get nodes`.

  - name: berth-work
    rules:
      - alert: BerthWakesSlow
        expr: histogram_quantile(0.95, sum by (tier, le) (rate(berth_wake_seconds_bucket[5m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Wakes of the tier {{ $labels.tier }} are slow. Has a pool too few workers?"
      - alert: BerthRouterRefuses
        expr: sum by (reason) (rate(berth_router_refusals_total{status=~"5.."}[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Routers refuse requests with {{ $labels.reason }}."
      - alert: BerthWorkloadsFailed
        expr: increase(berth_workloads_failed_total{kind!="Job"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Berth has given up on a workload of the kind {{ $labels.kind }}. See `berth events -A`."
      - alert: BerthServiceShort
        expr: berth_service_ready_replicas < berth_service_replicas
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Replicas are missing. See `berth why service {{ $labels.name }} -n {{ $labels.namespace }}`."
      - alert: BerthQueueWaitsLong
        expr: berth_queue_oldest_seconds{queue!=""} > 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Work that is over an hour old waits in the queue {{ $labels.queue }}."
      - alert: BerthStreamDrops
        expr: rate(berth_stream_events_total{outcome="dropped"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Stage {{ $labels.stage }} of {{ $labels.namespace }}/{{ $labels.name }} drops events."
