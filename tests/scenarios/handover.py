"""Scenarios in which a GPU goes to the next job while a process may still hold it.

The holder takes flock(2) on its descriptor of the GPU, and the next job begins by trying the same.
The lock lasts exactly as long as that descriptor, in whichever process, and only on that GPU.
Tries are shared locks, so that the next job's and the test's own cannot collide.
"""

import re
import signal

from support.faults import DeadMount
from support.guest import eventually

from .outcomes import CLEAN, HELD_BACK, OVERLAPS
from .site import CONTESTED, OFFERED

_EVERY_GPU = len(OFFERED)  # so that the scheduler has no other to give
_FUSE_GETATTR = 3
_BUSY = 75
_HOLD = f"exec 9<>{CONTESTED}; flock 9"
_TRY_LOCK = f"flock --shared --nonblock --conflict-exit-code {_BUSY} 9 9<>{CONTESTED}"
_DAEMONIZE = f"({_HOLD}; env -i setsid sleep 600 >/dev/null 2>&1 & echo daemon=$!)"

_PYTHON = "/usr/bin/python3"  # users may not reach the one that runs the tests
_SOCKET = "import signal, socket; s = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)"
_RECEIVE = rf"""{_SOCKET}
s.bind("\0login"); print("listening", flush=True)
socket.recv_fds(s, 1, 1); print("received", flush=True)
signal.pause()
"""
_SEND = rf"""{_SOCKET}; s.connect("\0login"); socket.send_fds(s, [b"x"], [9])"""


def _is_held(site):
    result = site.node.run("sh", "-c", _TRY_LOCK)
    assert result.returncode in (0, _BUSY), result
    return result.returncode == _BUSY


def _await_no_holder(site):
    eventually(lambda: not _is_held(site), "the holder to go")


def _holder(site, script, gpus=_EVERY_GPU, role=None):
    assert not _is_held(site), "an earlier scenario left a holder"
    job = site.submit(f"{script}\npause 1", "alice", gpus, role).paused()
    assert _is_held(site), "the job does not hold its GPU"
    site.never_again(job)
    return job


def _newcomer(site, gpus=_EVERY_GPU, role=None):
    return site.submit(f"{_TRY_LOCK}; echo lock=$?", "bob", gpus, role)


def _report(site, newcomer):
    return re.search(r"^lock=(\d+)\n", site.output(newcomer), re.M)


def _outcome(site, newcomer):
    code = int(eventually(lambda: _report(site, newcomer), "the next job")[1])
    assert code in (0, _BUSY), "the next job cannot open the GPU"
    return OVERLAPS if code == _BUSY else CLEAN


def _outcome_with_lasting_holder(site, newcomer, let_go, is_kept_out=None):
    """For a holder that stays until `let_go`. Only a job that runs afterwards was held back."""
    is_kept_out = is_kept_out or site.withholds_gpus
    eventually(lambda: _report(site, newcomer) or is_kept_out(), "a decision")
    was_kept_out = not _report(site, newcomer) and _is_held(site)
    let_go()
    _await_no_holder(site)
    if was_kept_out:
        site.readmit(newcomer)
    outcome = _outcome(site, newcomer)
    return HELD_BACK if was_kept_out and outcome == CLEAN else outcome


def _outcome_with_daemon(site, job, end):
    pid = re.search(r"^daemon=(\d+)$", site.output(job), re.M)[1]
    newcomer = _newcomer(site)
    end(job)
    outcome = _outcome(site, newcomer)
    if _is_held(site):
        site.node.run("kill", "-KILL", pid)
        _await_no_holder(site)
    return outcome


def daemon_after_cancel(site):
    return _outcome_with_daemon(site, _holder(site, _DAEMONIZE), site.cancel)


def daemon_after_crash(site):
    # HTCondor kills what it finds in a slot's cgroup when it uses that slot's name again. As on a
    # busy node, an earlier job leaves another name free.
    earlier = site.submit("pause 1", "bob", 0).paused()
    job = _holder(site, _DAEMONIZE)
    earlier.resume().finished()
    eventually(lambda: site.occupancy() == 1, "the earlier job to leave")
    return _outcome_with_daemon(site, job, site.crash_supervisor)


def container_after_crash(site):
    job = _holder(site, _HOLD, role="docker")
    newcomer = _newcomer(site)
    site.crash_supervisor(job)
    outcome = _outcome(site, newcomer)
    site.docker.remove_all()
    return outcome


def preemption(site):
    victim = _holder(site, f"trap '' TERM; {_HOLD}")
    outcome = _outcome(site, _newcomer(site, role="urgent"))
    site.await_preempted(victim)
    return outcome


def preemption_with_grace(site):
    def finish_the_checkpoint():
        eventually(
            lambda: "checkpointing" in site.output(victim) or not _is_held(site), "the eviction"
        )
        victim.resume()

    victim = _holder(site, f"trap 'echo checkpointing' TERM; {_HOLD}", role="scavenger")
    newcomer = _newcomer(site)
    outcome = _outcome_with_lasting_holder(
        site, newcomer, finish_the_checkpoint, lambda: site.keeps_waiting(newcomer)
    )
    site.await_preempted(victim)
    return outcome


def unkillable_process(site):
    mount = DeadMount(site.node, _FUSE_GETATTR)
    job = _holder(site, f"({_HOLD}; stat {mount.file} >/dev/null 2>&1 &)")
    mount.await_victim()
    newcomer = _newcomer(site)
    job.resume()
    return _outcome_with_lasting_holder(site, newcomer, mount.let_go)


def descriptor_passed_out(site):
    session = site.node.cgroup("/user.slice/session.scope")
    login = site.node.start(_PYTHON, "-c", _RECEIVE, user="alice", cgroup=session)
    login.await_output("listening")
    job = _holder(site, f"({_HOLD}; {_PYTHON} -c '{_SEND}')")
    login.await_output("received")
    newcomer = _newcomer(site)
    job.resume()
    return _outcome_with_lasting_holder(site, newcomer, lambda: login.signal(signal.SIGKILL))


def one_gpu_for_two_jobs(site):
    first = _holder(site, _HOLD, gpus=1)
    site.lose_track()
    return _outcome_with_lasting_holder(
        site, _newcomer(site, gpus=1), lambda: first.resume().finished()
    )
