"""What schedulers execute. It needs only the standard library, and the daemon's socket."""

HTCONDOR_WRAPPER = "gpufence-htcondor-wrapper"
CRON_OPTION = "--startd-cron"
SITE_WRAPPER_VARIABLE = "GPUFENCE_SITE_WRAPPER"
