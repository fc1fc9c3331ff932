"""The health check: drains the node while gpufence has a problem, and resumes it afterwards."""

import contextlib
import time
from pathlib import Path

from .. import link, modes
from . import say
from .chain import SiteProgram, inherited_environment, is_hook
from .context import Context, has_gpus_to_fence, saying_errors

KEY = "HealthCheckProgram"

_PATIENCE_SECONDS = 15
_USUAL_STATUSES = Path("/var/lib/gpufence/slurm-check-status")


def check_for_slurmd(hook: Context) -> int:
    """The site's own check runs beside ours, and so has all of the time that Slurm allows."""
    site = _SiteCheck(hook, hook.site_programs(), inherited_environment(), is_quiet=False)
    site.start()
    succeeded = _check(hook, site)
    _note_usual_status(hook, site.status())
    return site.status() or int(not succeeded)


def _usual_status(node: str) -> int:
    """What the site's check last gave on a node that it left in use. Slurm ignores the status."""
    with contextlib.suppress(OSError, ValueError):
        return int((_USUAL_STATUSES / node).read_bytes())
    return 0


def _note_usual_status(hook: Context, status: int) -> None:
    if has_gpus_to_fence() and status != _usual_status(hook.node):
        with saying_errors(), contextlib.suppress(OSError):
            state = hook.drains.state()
            if not (state.is_ours or state.is_anothers):
                _USUAL_STATUSES.mkdir(parents=True, exist_ok=True)
                (_USUAL_STATUSES / hook.node).write_text(f"{status}\n")


def check_now(node: str) -> None:
    """Does now what the next health check would. The site's runs only before a resumption."""
    hook = Context(KEY, node)
    configured = hook.conf.last(KEY)
    programs = [configured] if configured and not is_hook(configured, KEY) else hook.site_programs()
    _check(hook, _SiteCheck(hook, programs, {b"SLURMD_NODENAME": node.encode()}, is_quiet=True))


class _SiteCheck:
    """The site's own health check, if it has one."""

    def __init__(
        self, hook: Context, programs: list[str], environment: dict[bytes, bytes], is_quiet: bool
    ) -> None:
        self.path = programs[0] if programs else None
        self._hook = hook
        self._environment = environment
        self._is_quiet = is_quiet
        self._run: SiteProgram | None = None

    def start(self) -> None:
        if self.path:
            self._run = SiteProgram(self.path, self._environment, self._is_quiet)

    def status(self) -> int:
        if not self._run:
            self.start()
        return self._run.status(self._hook.seconds) if self._run else 0

    def repeat_if_time_allows(self) -> None:
        now = time.monotonic()
        if self._run and now + (now - self._run.began) < self._hook.slurm.deadline:
            self.start()
            self.status()


def _check(hook: Context, site: _SiteCheck) -> bool:
    if not has_gpus_to_fence():
        return True
    try:
        needs_no_daemon = modes.current() in (modes.DISARMED, modes.OFF)
        reply = {} if needs_no_daemon else hook.ask("slurm-health", _PATIENCE_SECONDS)
        problem = reply.get("problem")
    except link.OutOfTimeError:
        return True  # slow is not broken, and the next check will tell
    except link.LinkError as error:
        problem = str(error)
    with saying_errors():
        state = hook.drains.state()
        if state.is_prolog_error and hook.refusals.may_have_drained():
            state = hook.drains.claim("a Prolog refused its job, and could not reach slurmctld")
            hook.refusals.forget_drains()
        if problem and state.offers_gpus and link.is_enforcing():
            say(f"{hook.node} is drained: {problem}")
            hook.drains.drain(problem, state)
            return True
        hook.refusals.release_held_jobs()
        if hook.drains.can_resume(state):
            _resume(hook, site)
        else:
            hook.drains.clear_stale_reason(state)
        return True
    return False


def _resume(hook: Context, site: _SiteCheck) -> None:
    """A check such as NHC keeps the reason of a drained node, so only its status tells."""
    status = site.status()
    state = hook.drains.state()  # the site's check may have put its own reason there
    if status not in (0, _usual_status(hook.node)):
        problem = f"not resumed while the site's health check, {site.path}, fails"
        say(f"{hook.node} is {problem}")
        hook.drains.drain(problem, state)
    elif hook.drains.can_resume(state):
        hook.drains.resume()
        site.repeat_if_time_allows()  # some checks do nothing at all on a drained node
