# Prometheus alert rules, for a scrape job named `clew`. See docs/monitoring.md.
groups:
  - name: clew
    rules:
      - alert: ClewHasNoLeader
        expr: absent(clew_leader{job="clew"} == 1)
        for: 1m
        labels: {severity: page}
        annotations:
          summary: There is no leader. Running jobs continue, but nothing new starts.

      - alert: ClewIsPaused
        expr: clew_paused == 1
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} has a restored log, and starts nothing until `clew resume`."

      - alert: ClewRefusesWrites
        expr: clew_leader == 1 and clew_writable == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} cannot write its log. Check its disk or database."

      - alert: ClewIsDown
        expr: up{job="clew"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses the scrape's token."

      - alert: ClewRestartsOften
        expr: changes(clew_process_start_time_seconds[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in half an hour."

      - alert: ClewCommitsAreSlow
        expr: histogram_quantile(0.99, rate(clew_commit_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One commit in a hundred takes over {{ $value | humanizeDuration }}."

      - alert: ClewHistoryLags
        expr: clew_projection_lag_events > 100000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: History is behind the log, so queries wait and finished work stays in memory.

      - alert: ClewRecoveryIsSlow
        expr: clew_recovery_seconds > 30
        labels: {severity: warning}
        annotations:
          summary: "The last recovery took {{ $value | humanizeDuration }}. Run `clew verify`."

      - alert: ClewNodesAreLost
        expr: clew_nodes{state="lost"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Lost nodes: {{ $value }}. See `clew nodes --state lost`."

      - alert: ClewNodesAreDisconnected
        expr: clew_nodes_disconnected > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Nodes whose agent is disconnected: {{ $value }}. See `clew nodes`."

      - alert: ClewNodesHaveProblems
        expr: clew_nodes_with_problem > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Nodes whose agent cannot start containers: {{ $value }}. See `clew nodes`."

      - alert: ClewQueueIsStarved
        expr: clew_queue_pending > 0 and clew_queue_allocated < 0.8 * clew_queue_guaranteed
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} waits while it is below its guarantee of {{ $labels.resource }}."

      - alert: ClewWaitsAreLong
        expr: histogram_quantile(0.9, rate(clew_wait_seconds_bucket[1h])) > 4 * 3600
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "One container in ten in {{ $labels.queue }} waited over four hours."

      - alert: ClewPreemptsMuch
        expr: >-
          rate(clew_decisions_total{decision="preempt"}[30m])
          > ignoring (decision) 0.2 * rate(clew_decisions_total{decision="allocate"}[30m])
        for: 30m
        labels: {severity: info}
        annotations:
          summary: More than one container is preempted for every five that are placed.
