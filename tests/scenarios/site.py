"""What the scenarios need of a scheduler, and the node that both schedulers get."""

from support.node import MINORS

OFFERED = MINORS[:3]
OMITTED = MINORS[3]
CONTESTED = f"/dev/nvidia{OFFERED[0]}"  # the GPU that changes hands


class Site:
    """A running scheduler with one node. Leaving its context removes it all.

    It offers three of the node's four GPUs, and with `fenced` has gpufence too. One that is
    `faulty` gives the contested GPU to two jobs. A subclass has `node`, `version`, `docker`,
    and these:

    start()
    submit(script, user, gpus, role, stdin)  a job; role is None, "urgent", "scavenger" or "docker"
    output(job), minors(job)                 what it printed, and the GPUs that it was given
    was_denied_input(job)                    whether opening its input gave EPERM
    cancel(job), crash_supervisor(job)       two ways to end it
    await_preempted(job)                     the scheduler's own record of a third
    occupancy()                              how many jobs have a share of the node
    withholds_gpus()                         whether it has taken a GPU or the node out of use
    clear()                                  ends every job, and waits for an idle node
    """

    runs_docker_jobs = False

    def __init__(self, system, fenced):
        self._system, self.fenced = system, fenced

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self._system.__exit__(None)
            raise
        return self

    def __exit__(self, failure, *_):
        try:
            if failure is AssertionError:
                self._system.print_logs()
        finally:
            self._system.__exit__(None)

    def never_again(self, job):
        """Keeps a job that is evicted from coming back for its GPUs."""

    def lose_track(self):
        """Whatever a faulty site still needs, once the contested GPU is in use."""

    def readmit(self, job):
        """What an admin does for a job that was held back, once the holder is gone."""

    def keeps_waiting(self, job):
        """Whether gpufence has stopped the job before its first instruction."""
        return self.fenced and job.id in [each["name"] for each in self.node.status()["waiting"]]
