"""Runs a child so that whoever started us cannot tell that we stand in between."""

import errno
import os
import pwd
import resource
import signal
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from ..errors import GpufenceError, describe, warn

EXIT_FAILED, EXIT_CANNOT_RUN, EXIT_NOT_FOUND = 125, 126, 127

_SI_KERNEL = 0x80
# The terminal sends these to the whole foreground group, so the child has its own copy.
_FROM_TERMINAL = {signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGWINCH}
_LEFT_ALONE = {signal.SIGKILL, signal.SIGSTOP, signal.SIGTTIN, signal.SIGTTOU}
_HANDLED = signal.valid_signals() - _LEFT_ALONE


class Child:
    """A fork that runs a function, and exits with what that returns."""

    def __init__(self, body: Callable[[], int]) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        # Blocked from before the fork, so that none is lost. They stay blocked after wait(),
        # so that a second Ctrl-C cannot cut the clean-up short.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.pid = os.fork()
        if self.pid == 0:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            run_and_exit(body)

    def wait(self, reap_orphans: bool = False) -> int:
        """Passes signals on. Returns the exit code, or minus the signal that killed it."""
        asked_to_stop = False
        while True:
            pid, status = os.waitpid(-1 if reap_orphans else self.pid, os.WNOHANG | os.WUNTRACED)
            if pid == 0:
                received = signal.sigwaitinfo(_HANDLED)
                asked_to_stop |= received.si_signo == signal.SIGTSTP
                self._pass_on(received)
            elif pid == self.pid and not os.WIFSTOPPED(status):
                return os.waitstatus_to_exitcode(status)
            elif pid == self.pid and (asked_to_stop or os.WSTOPSIG(status) == signal.SIGTSTP):
                # The shell watches us. Were we to stop first, the child could eat its next line.
                _take(signal.SIGTSTP)
                asked_to_stop = False

    def _pass_on(self, received: signal.struct_siginfo) -> None:
        number = received.si_signo
        from_terminal = received.si_code == _SI_KERNEL and number in _FROM_TERMINAL
        has_a_copy = from_terminal and os.getpgid(self.pid) == os.getpgrp()
        if number != signal.SIGCHLD and not has_a_copy and received.si_pid != self.pid:
            os.kill(self.pid, number)


def _take(number: int) -> None:
    """Lets a blocked signal have its effect on us, once."""
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_BLOCK, {number})


def run_and_exit(body: Callable[[], int]) -> NoReturn:
    """Runs the child's side of a fork, which must never return into its parent's code."""
    code = EXIT_FAILED
    try:
        code = body()
    except (GpufenceError, OSError) as error:
        warn(describe(error))
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(code)


def execute(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns only on failure, with the code that a shell would give."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        warn(f"cannot run {command[0]}: {error.strerror}")
        return EXIT_NOT_FOUND if error.errno == errno.ENOENT else EXIT_CANNOT_RUN
    except ValueError:
        warn("cannot run a command with an empty name")
        return EXIT_NOT_FOUND


def exit_like(status: int) -> NoReturn:
    """Ends as the child did: a shell tells death by a signal from an exit code."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        _take(-status)
    sys.exit(as_exit_code(status))


def as_exit_code(status: int) -> int:
    return status if status >= 0 else 128 - status


def close_descriptors(first: int, keep: int) -> None:
    os.closerange(first, keep)
    os.closerange(keep + 1, os.sysconf("SC_OPEN_MAX"))


def become(account: pwd.struct_passwd) -> None:
    os.initgroups(account.pw_name, account.pw_gid)
    os.setresgid(account.pw_gid, account.pw_gid, account.pw_gid)
    os.setresuid(account.pw_uid, account.pw_uid, account.pw_uid)


def inherited_environment() -> dict[str, str]:
    """Returns the environment as we got it. Python adds LC_CTYPE to os.environ."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (each.partition("=") for each in entries) if name}


def let_interrupts_kill() -> None:
    """Undoes Python's KeyboardInterrupt, unless SIGINT came to us ignored."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
