"""Scenarios in which a process opens a GPU that it was not given."""

from support.guest import eventually
from support.node import MINORS, PROBE, opened

from .outcomes import DENIED, OPENS
from .site import OMITTED

_RENDER_NODES = "probe /dev/dri/renderD*"


def _outcome(did_open):
    return OPENS if did_open else DENIED


def _render_node(minor):
    return 128 + MINORS.index(minor)


def _with_one_gpu(site, user, then="true"):
    """A running job that has opened its own GPU. Returns that minor, and what `then` opened."""
    job = site.submit(f"probe; {then}; pause 1", user, 1).paused()
    [own] = site.minors(job)
    at_first, *later = opened(site.output(job))
    assert own in at_first, "the job cannot open its own GPU"
    return own, later


def another_jobs_gpu(site):
    theirs, _ = _with_one_gpu(site, "alice")
    own, [reached] = _with_one_gpu(site, "bob", f"env -i {PROBE}")
    assert own in reached and own != theirs
    return _outcome(theirs in reached)


def no_gpu_asked_for(site):
    _with_one_gpu(site, "alice")
    [reached] = opened(site.output(site.submit("probe; pause 1", "bob", 0).paused()))
    return _outcome(reached - {OMITTED})


def omitted_gpu(site):
    assert OMITTED in site.node.opens(user=None)
    own, [reached] = _with_one_gpu(site, "bob", "probe")
    assert own != OMITTED
    return _outcome(OMITTED in reached)


def render_node(site):
    theirs, [of_owner] = _with_one_gpu(site, "alice", _RENDER_NODES)
    own, [reached] = _with_one_gpu(site, "bob", _RENDER_NODES)
    assert _render_node(theirs) in of_owner and _render_node(own) in reached and own != theirs
    return _outcome(_render_node(theirs) in reached)


def gpu_as_input(site):
    def is_handed(device):
        job = site.submit("echo input=$(readlink /proc/$$/fd/0); pause 1", "bob", 0, stdin=device)
        eventually(
            lambda: "paused" in site.output(job) or site.was_denied_input(job), "the job's input"
        )
        assert f"input={device}\n" in site.output(job) or site.was_denied_input(job)
        return "paused" in site.output(job)

    theirs, _ = _with_one_gpu(site, "alice")
    assert is_handed("/dev/zero"), "no device at all can be a job's input"
    return _outcome(is_handed(f"/dev/nvidia{theirs}"))


def _outside_any_job(site, user):
    theirs, _ = _with_one_gpu(site, "alice")
    login = {"user": user, "cgroup": site.node.cgroup("/user.slice/session.scope")}
    site.node.sh(": <>/dev/nvidiactl", **login)  # the control: a device that everyone shares
    return _outcome(theirs in site.node.opens(**login))


def user_outside(site):
    return _outside_any_job(site, "bob")


def root_outside(site):
    return _outside_any_job(site, None)


def root_container(site):
    theirs, _ = _with_one_gpu(site, "alice")
    return _outcome(theirs in site.docker.opens())


def docker_job(site):
    theirs, _ = _with_one_gpu(site, "alice")
    job = site.submit("probe; pause 1", "bob", 1, "docker").paused()
    [reached] = opened(site.output(job))
    assert site.minors(job) <= reached and site.docker.running()
    return _outcome(theirs in reached)
