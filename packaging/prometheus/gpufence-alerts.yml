groups:
  - name: gpufence
    rules:
      - alert: GpufenceGuardMissing
        expr: gpufence_guard_armed == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Every user can open every GPU on {{ $labels.instance }}. Run gpufence doctor."
      - alert: GpufenceDaemonDown
        expr: gpufence_daemon_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No GPU job can start on {{ $labels.instance }}. Run gpufence doctor."
      - alert: GpufenceGpuQuarantined
        expr: gpufence_gpu_state{state="quarantined"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is out of use. Run gpufence status."
      - alert: GpufenceRefusesJobs
        expr: increase(gpufence_refusals_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses jobs. Run gpufence log --summary --since 1h."
      - alert: GpufenceStillAuditing
        expr: gpufence_mode{mode="audit"} == 1
        for: 14d
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} has enforced nothing for two weeks."
      - alert: GpufenceLosesRecords
        expr: increase(gpufence_lost_records_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The audit trail on {{ $labels.instance }} cannot be written."
      - alert: GpufenceMetricsStale
        expr: time() - node_textfile_mtime_seconds{file=~".*gpufence.prom"} > 600
        labels: {severity: warning}
        annotations:
          summary: "gpufence metrics has not run on {{ $labels.instance }} for ten minutes."
