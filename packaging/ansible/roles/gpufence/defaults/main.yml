# See fleet.md in gpufence's manual.

# htcondor, slurm or none. It has no default.
gpufence_scheduler: ""
# enforce, audit or "off".
gpufence_mode: audit
# Every other key of gpufence.toml.
gpufence_settings: {}

# A deb or an rpm on the control machine. Without one, the node's repositories give the package.
gpufence_package_file: ""
gpufence_package_name: gpufence

gpufence_integrate_file: ""
gpufence_reconfigure: true
gpufence_require_doctor: true
gpufence_rearm: false
gpufence_replace_settings: false

gpufence_metrics: true
gpufence_metrics_directory: /var/lib/prometheus/node-exporter
