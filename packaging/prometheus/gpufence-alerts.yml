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
          summary: "The daemon on {{ $labels.instance }} is down. If the node enforces, no GPU job can start. Run gpufence doctor."
      - alert: GpufenceNotReady
        # A daemon that is down has its own alert.
        expr: gpufence_ready == 0 and on(instance) gpufence_daemon_up == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No GPU job can start on {{ $labels.instance }}. Run gpufence status."
      - alert: GpufenceDoctorFinding
        # Two runs must agree, since a finding stays in the file for an hour after it is mended.
        # The kinds that are left out have quicker alerts of their own.
        expr: >-
          gpufence_doctor_findings{kind!~"no-daemon|disarmed|bad-configuration"} > 0
          unless on(instance) gpufence_mode{mode="off"} == 1
        for: 90m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has the finding {{ $labels.kind }}. Run gpufence doctor for the fix."
      - alert: GpufenceDoctorIncomplete
        expr: gpufence_doctor_unchecked > 0 unless on(instance) gpufence_mode{mode="off"} == 1
        for: 90m
        labels: {severity: warning}
        annotations:
          summary: "Some checks cannot be made on {{ $labels.instance }}. Run gpufence doctor."
      - alert: GpufenceDaemonOutdated
        # PromQL cannot compare two labels, so this copies one over the other and matches.
        expr: >-
          gpufence_info{daemon_version!=""} unless on(instance, daemon_version)
          label_replace(max by (instance, version) (gpufence_info), "daemon_version", "$1", "version", "(.*)")
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $labels.version }} and runs {{ $labels.daemon_version }}. Run systemctl restart gpufence."
      - alert: GpufenceMixedVersions
        expr: count(count by (version) (gpufence_info)) > 1
        for: 7d
        labels: {severity: info}
        annotations:
          summary: "The nodes have had several versions of gpufence for a week."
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
      - alert: GpufenceDoctorStale
        expr: time() - node_textfile_mtime_seconds{file=~".*gpufence-doctor.prom"} > 3 * 3600
        # After a long power-off the file is old until the timer's first run.
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "gpufence metrics --doctor has not run on {{ $labels.instance }} for three hours."
