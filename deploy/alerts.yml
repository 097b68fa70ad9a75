groups:
  - name: videoinfer-server
    rules:
      - alert: VideoinferDown
        expr: up{job="videoinfer"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses Prometheus's token."
      - alert: VideoinferRestarting
        # A server that is back within two minutes is never Down.
        expr: changes(process_start_time_seconds{job="videoinfer"}[15m]) > 2
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps restarting. The log has the cause."
      - alert: VideoinferUnhealthy
        expr: videoinfer_healthy == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is stuck, has no worker or cannot write its records."
      - alert: VideoinferWorkerDied
        expr: increase(videoinfer_worker_deaths_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A worker of {{ $labels.instance }} has died. The log has the cause."
      - alert: VideoinferGraphRefused
        expr: videoinfer_graph_reload_failed == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot use its saved graph, and runs the one before."
      - alert: VideoinferSourceListRefused
        expr: videoinfer_source_list_failed == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot use its saved list of sources."

  - name: videoinfer-cameras
    rules:
      - alert: VideoinferCameraOffline
        # Summed, so that a change between states does not start the wait again.
        expr: sum without (state) (videoinfer_source_state{state!="running"}) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.source }} on {{ $labels.instance }} is offline. The server's page has the cause."
      - alert: VideoinferCameraUnstable
        expr: increase(videoinfer_source_reconnects_total[15m]) > 5
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.source }} on {{ $labels.instance }} keeps losing its connection."
      - alert: VideoinferFramesDropped
        expr: >-
          sum without (outcome) (rate(videoinfer_source_frames_total{outcome="dropped"}[5m]))
          / sum without (outcome) (rate(videoinfer_source_frames_total{outcome!="skipped"}[5m]))
          > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.source }} on {{ $labels.instance }} drops {{ $value | humanizePercentage }} of its frames."
      - alert: VideoinferFramesFailing
        expr: >-
          sum without (outcome) (rate(videoinfer_source_frames_total{outcome="failed"}[5m]))
          / sum without (outcome) (rate(videoinfer_source_frames_total{outcome!="skipped"}[5m]))
          > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the frames of {{ $labels.source }} on {{ $labels.instance }} fail."
      - alert: VideoinferLatencyHigh
        expr: histogram_quantile(0.99, rate(videoinfer_source_latency_seconds_bucket[5m])) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The p99 latency of {{ $labels.source }} on {{ $labels.instance }} is {{ $value | humanizeDuration }}."

  - name: videoinfer-output
    rules:
      - alert: VideoinferPublisherDisconnected
        expr: videoinfer_publisher_connected == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $labels.publisher }}."
      - alert: VideoinferPublisherBacklog
        expr: >-
          videoinfer_publisher_queued
          / sum without (outcome) (rate(videoinfer_publisher_messages_total{outcome="delivered"}[5m]))
          > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "What waits on {{ $labels.instance }} for {{ $labels.publisher }} would take over a minute to send."
      - alert: VideoinferMessagesLost
        expr: >-
          sum without (outcome) (increase(videoinfer_publisher_messages_total{outcome=~"dropped|errors"}[15m]))
          > 0
        labels: { severity: critical }
        annotations:
          summary: "Messages from {{ $labels.instance }} to {{ $labels.publisher }} were dropped or refused."
      - alert: VideoinferDiskLow
        expr: videoinfer_disk_low == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The disk of {{ $labels.instance }} is nearly full."
      - alert: VideoinferRetentionFailing
        expr: videoinfer_retention_failed == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot delete a file that is due."
      - alert: VideoinferRecordsLost
        expr: sum without (source) (increase(videoinfer_records_unwritten_total[15m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has lost records to a full disk."
