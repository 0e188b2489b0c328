# Alert rules for maintd's metrics. Add this file to rule_files in prometheus.yml.
groups:
  - name: maintd
    rules:
      - alert: MaintdDatabaseUnhealthy
        expr: maintd_health{state!="healthy"} == 1
        # Most damage is repaired sooner than this.
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.database }} on {{ $labels.instance }} is {{ $labels.state }}. Run `maintd status`."

      - alert: MaintdBackupOverdue
        expr: maintd_problems{kind="backup_overdue"} > 0
        for: 1h
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.database }} on {{ $labels.instance }} lacks a recent backup. Run `maintd status`."

      - alert: MaintdPointsBehind
        expr: maintd_problems{kind="points_behind"} > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The points of {{ $labels.database }} on {{ $labels.instance }} are behind. Run `maintd status`."

      - alert: MaintdNeedsAttention
        expr: maintd_problems{kind!~"backup_overdue|points_behind"} > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.database }} on {{ $labels.instance }}: {{ $labels.kind }}. Run `maintd status`."

      # A text file outlives the daemon that wrote it. Under cron, raise the limit to the gap between runs.
      - alert: MaintdSilent
        expr: time() - maintd_last_visit_timestamp_seconds > 900
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "maintd on {{ $labels.instance }} has stopped looking at {{ $labels.database }}."

      # The port does not. This assumes a scrape job named maintd.
      - alert: MaintdDown
        expr: up{job="maintd"} == 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "maintd on {{ $labels.instance }} does not answer."

      - alert: MaintdAlertsUndelivered
        expr: maintd_undelivered_alerts > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "maintd on {{ $labels.instance }} cannot deliver its own alerts. Run `maintd alerts test`."
