# For `promtool test rules`. Time starts at 0.
rule_files: [../../deployments/monitoring/alerts.yaml]
evaluation_interval: 5m
tests:
  - interval: 5m
    input_series:
      - { series: 'stagein_dataset_ready{instance="a", dataset="broken"}', values: 0x200 }
      - { series: 'stagein_dataset_expected{instance="a", dataset="broken"}', values: 1x200 }
      - { series: 'stagein_dataset_damaged_files{instance="a", dataset="broken"}', values: 2x200 }
      - { series: 'stagein_dataset_failing{instance="a", dataset="broken"}', values: 1x200 }
      - { series: 'stagein_dataset_sync_due_timestamp_seconds{instance="a", dataset="broken"}', values: 0x200 }

      - { series: 'stagein_dataset_ready{instance="a", dataset="evicted"}', values: 0x200 }
      - { series: 'stagein_dataset_expected{instance="a", dataset="evicted"}', values: 0x200 }
      - { series: 'stagein_dataset_failing{instance="a", dataset="evicted"}', values: 0x200 }
      - { series: 'stagein_dataset_sync_due_timestamp_seconds{instance="a", dataset="evicted"}', values: 0x200 }
      - { series: 'stagein_dataset_last_audit_timestamp_seconds{instance="a", dataset="evicted"}', values: -2000000x200 }

      # Node b got the old version last, but c has the newer one. Node d holds another share.
      - { series: 'stagein_dataset_info{instance="a", dataset="x", version="old"}', values: 1x200 }
      - { series: 'stagein_dataset_info{instance="b", dataset="x", version="old"}', values: 1x200 }
      - { series: 'stagein_dataset_info{instance="c", dataset="x", version="new"}', values: 1x200 }
      - { series: 'stagein_dataset_info{instance="d", dataset="x", version="half", part="--split 0/2"}', values: 1x200 }
      - { series: 'stagein_dataset_published_timestamp_seconds{instance="a", dataset="x"}', values: -2000000x200 }
      - { series: 'stagein_dataset_published_timestamp_seconds{instance="b", dataset="x"}', values: -10x200 }
      - { series: 'stagein_dataset_published_timestamp_seconds{instance="c", dataset="x"}', values: -20x200 }
      - { series: 'stagein_dataset_published_timestamp_seconds{instance="d", dataset="x"}', values: -2000000x200 }
      - { series: 'stagein_dataset_ready{instance="a", dataset="x"}', values: 1x200 }
      - { series: 'stagein_dataset_ready{instance="b", dataset="x"}', values: 1x200 }
      - { series: 'stagein_dataset_ready{instance="c", dataset="x"}', values: 1x200 }
      - { series: 'stagein_dataset_ready{instance="d", dataset="x"}', values: 1x200 }
      - { series: 'stagein_dataset_last_audit_timestamp_seconds{instance="c", dataset="x"}', values: -2000000x200 }
      - { series: 'stagein_dataset_last_audit_timestamp_seconds{instance="d", dataset="x"}', values: 0x200 }

      - { series: 'stagein_disk_size_bytes{instance="a"}', values: 100x200 }
      - { series: 'stagein_disk_free_bytes{instance="a"}', values: 1x200 }
      - { series: 'stagein_disk_evictable_bytes{instance="a"}', values: 0x200 }
      - { series: 'stagein_disk_size_bytes{instance="b"}', values: 100x200 }
      - { series: 'stagein_disk_free_bytes{instance="b"}', values: 1x200 }
      - { series: 'stagein_disk_evictable_bytes{instance="b"}', values: 60x200 }

      - { series: 'up{job="stagein", instance="gone"}', values: 0x200 }
      - { series: 'up{job="other", instance="not-ours"}', values: 0x200 }
      - { series: 'stagein_node_healthy{instance="hung"}', values: 0x200 }
      - { series: 'stagein_node_healthy{instance="a"}', values: 1x200 }
      - { series: 'stagein_node_config_refused{instance="a"}', values: 1x200 }
      - { series: 'stagein_node_config_refused{instance="b"}', values: 0x200 }
    promql_expr_test:
      - expr: count by (alertname, instance, dataset) (ALERTS{alertstate="firing"})
        eval_time: 13h
        exp_samples:
          - { labels: '{alertname="StageinDatasetNotReady", instance="a", dataset="broken"}', value: 1 }
          - { labels: '{alertname="StageinDatasetDamaged", instance="a", dataset="broken"}', value: 1 }
          - { labels: '{alertname="StageinSyncFailing", instance="a", dataset="broken"}', value: 1 }
          - { labels: '{alertname="StageinDatasetFellBehind", instance="a", dataset="broken"}', value: 1 }
          - { labels: '{alertname="StageinDatasetOutdated", instance="a", dataset="x"}', value: 1 }
          - { labels: '{alertname="StageinDatasetOutdated", instance="b", dataset="x"}', value: 1 }
          - { labels: '{alertname="StageinNoRecentAudit", instance="a", dataset="x"}', value: 1 }
          - { labels: '{alertname="StageinNoRecentAudit", instance="c", dataset="x"}', value: 1 }
          - { labels: '{alertname="StageinDiskLow", instance="a"}', value: 1 }
          - { labels: '{alertname="StageinNodeDown", instance="gone"}', value: 1 }
          - { labels: '{alertname="StageinNodeDown", instance="hung"}', value: 1 }
          - { labels: '{alertname="StageinConfigRefused", instance="a"}', value: 1 }
