"""HTCondor: a wrapper asks for each job's lease, and the startd says which GPUs the job has."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ...node.cgroups import Hierarchy
    from ..api import Admin, Hooks
    from ..services import Daemon
    from .jobs import HtcondorJobs

NAME = "htcondor"
# hooks/htcondor has its own copies of these.
WRAPPER_FILE = "gpufence-htcondor-wrapper"
DOCKER_WRAPPER_FILE = "gpufence-htcondor-docker"
SKIP_VARIABLE = (
    "GPUFENCE_SKIP_OWN_LINES"  # with it, condor_config_val shows the site's own settings
)
CRON_OPTION = "--startd-cron"
SITE_WRAPPER_VARIABLE = "GPUFENCE_SITE_WRAPPER"


def make_jobs(hierarchy: "Hierarchy") -> "HtcondorJobs":
    from .jobs import HtcondorJobs

    return HtcondorJobs(hierarchy)


def make_hooks(jobs: "HtcondorJobs", daemon: "Daemon") -> "Hooks":
    from .hooks import HtcondorHooks

    return HtcondorHooks(jobs, daemon)


def make_admin() -> "Admin":
    from .admin import HtcondorAdmin

    return HtcondorAdmin()
