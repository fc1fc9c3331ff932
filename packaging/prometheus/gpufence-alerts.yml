groups:
  - name: gpufence
    rules:
      - alert: GpufenceGuardMissing
        expr: gpufence_guard_armed == 0 unless on(instance) gpufence_mode{mode="off"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Every user can open every GPU on {{ $labels.instance }}. Run gpufence doctor."
      - alert: GpufenceDaemonDown
        expr: gpufence_daemon_up == 0 unless on(instance) gpufence_mode{mode="off"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No GPU job can start on {{ $labels.instance }}. Run gpufence doctor."
      - alert: GpufenceBadConfiguration
        expr: gpufence_bad_configuration == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs on its last good settings. Run gpufence doctor."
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
      - alert: GpufenceJobsMissTheirHook
        # The second half is for a count that was already there at the first scrape.
        expr: >-
          increase(gpufence_missed_jobs_total[1h]) > 0
          or (gpufence_missed_jobs_total > 0 unless gpufence_missed_jobs_total offset 1h)
        labels: {severity: warning}
        annotations:
          summary: "GPU jobs on {{ $labels.instance }} start without their lease: {{ $labels.cause }}. Run gpufence status."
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
