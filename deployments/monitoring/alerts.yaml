# Prometheus alert rules for stagein nodes. List this file under `rule_files`.
# The scrape job's name must contain "stagein", and the times are yours to change.
groups:
  - name: stagein
    rules:
      - alert: StageinDatasetNotReady
        expr: stagein_dataset_ready == 0 and stagein_dataset_expected == 1
        for: 1h # longer than a first stage takes
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.dataset }} is not ready on {{ $labels.instance }}"
          description: "`stagein fleet status` says why."

      - alert: StageinDatasetDamaged
        expr: stagein_dataset_damaged_files > 0 and stagein_dataset_expected == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.dataset }} is damaged on {{ $labels.instance }}"
          description: "Missing or changed files: {{ $value }}. `stagein fleet audit --repair` mends them."

      - alert: StageinSyncFailing
        expr: stagein_dataset_failing == 1
        for: 15m # the node retries by itself
        labels: { severity: warning }
        annotations:
          summary: "Syncs of {{ $labels.dataset }} fail on {{ $labels.instance }}"
          description: "`stagein fleet status` and the node's log have the error."

      - alert: StageinDatasetFellBehind
        expr: time() - stagein_dataset_sync_due_timestamp_seconds > 6 * 3600 and stagein_dataset_expected == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.dataset }} has missed its schedule on {{ $labels.instance }}"
          description: "A sync was due {{ $value | humanizeDuration }} ago. It fails, or waits for a job or another run."

      # The newest version is the one that first came to any node last.
      - alert: StageinDatasetOutdated
        expr: |
          stagein_dataset_info
          unless on (job, dataset, part, version)
          topk by (job, dataset, part) (1,
            min by (job, dataset, part, version) (
              stagein_dataset_info * ignoring (part, version) group_left stagein_dataset_published_timestamp_seconds
            )
          )
        for: 12h # longer than an update of the fleet takes
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has an older {{ $labels.dataset }} than other nodes"
          description: "It holds version {{ $labels.version }}. `stagein fleet sync` updates it."

      # What was never audited counts from when it was staged, whatever updates came since.
      - alert: StageinNoRecentAudit
        expr: |
          time() - (
            stagein_dataset_last_audit_timestamp_seconds
            or stagein_dataset_published_timestamp_seconds offset 14d
            or stagein_dataset_published_timestamp_seconds
          ) > 14 * 86400
          and stagein_dataset_ready == 1
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.dataset }} has no recent audit on {{ $labels.instance }}"
          description: "None for {{ $value | humanizeDuration }}. Run `stagein fleet audit`, or schedule it."

      - alert: StageinDiskLow
        expr: (stagein_disk_free_bytes + stagein_disk_evictable_bytes) / stagein_disk_size_bytes < 0.05
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.mountpoint }} is nearly full on {{ $labels.instance }}"
          description: "{{ $value | humanizePercentage }} is free or can be evicted. `stagein list` shows what takes it."

      - alert: StageinNodeDown
        expr: up{job=~".*stagein.*"} == 0 or stagein_node_healthy == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The stagein node {{ $labels.instance }} is down or hangs"
          description: "See its log, and that its disks answer."

      - alert: StageinConfigRefused
        expr: stagein_node_config_refused == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has refused its changed config"
          description: "It keeps the old one, but would not start again. `stagein node CONFIG --check` says why."
