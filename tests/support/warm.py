"""Starts nodes and gpufence's commands by fork, from a Python that has already imported them.

Importing takes nine tenths of a short command's time. The code that runs is the installed
package's, from its entry point. Only the kernel tests do this; all others execute the programs.
"""

import multiprocessing
import os
import select
import signal
import subprocess
import sys
import traceback
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from . import agent

_NAMESPACES = {"--net": 0x40000000, "--uts": 0x04000000, "--ipc": 0x08000000}

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["support.preloaded"])


class WarmNode:
    """Stands in for the Popen of `gpufence sim`, with the agent as its command."""

    def __init__(self, kind, count, private, environment):
        with mock.patch.dict(os.environ, PYTHONPATH=environment["PYTHONPATH"]):
            forkserver.ensure_running()
        requests, asking = _server.Pipe(duplex=False)
        hearing, answers = _server.Pipe(duplex=False)
        arguments = (requests, answers, kind, count, private, environment)
        self._process = _server.Process(target=_simulate, args=arguments)
        self._process.start()
        with requests, answers, asking, hearing:
            self.stdin = open(os.dup(asking.fileno()), "wb")  # noqa: SIM115
            self.stdout = open(os.dup(hearing.fileno()), "rb")  # noqa: SIM115

    def wait(self, seconds):
        self._process.join(seconds)
        assert self._process.exitcode is not None, "the node does not end"

    def kill(self):
        self._process.kill()


def _simulate(requests, answers, kind, count, private, environment):
    from gpufence.node import linux
    from gpufence.sim import machines, node

    os.dup2(requests.fileno(), 0)
    os.dup2(answers.fileno(), 1)
    os.environ.clear()
    os.environ.update(environment)
    _reopen_streams()
    linux.unshare(sum(_NAMESPACES[each] for each in private))
    agent.launchers.append(_launch)
    os._exit(node.simulate(machines.ready_made(kind, count), lambda: agent.serve() or 0))


class _Fork:
    """As much of a Popen as the agent uses."""

    def __init__(self, args, pid):
        self.args, self.pid, self.returncode = args, pid, None

    def poll(self):
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, seconds):
        from gpufence.node import linux

        if self.poll() is None:
            with open(linux.pidfd_open(self.pid), "rb", buffering=0) as exits:
                if not select.select([exits], [], [], seconds)[0]:
                    raise subprocess.TimeoutExpired(self.args, seconds)
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def _launch(argv, streams, environment, enter):
    if Path(argv[0]).name != "gpufence" or {"sim", "demo"} & {*argv[1:2]}:
        return None
    if pid := os.fork():
        return _Fork(argv, pid)
    code = 1
    try:
        for fd, stream in enumerate(streams):
            os.dup2(stream.fileno(), fd)
        os.closerange(3, 1 << 16)
        os.chdir("/")
        os.environ.update(environment)
        enter()
        code = _main(argv)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _main(argv):
    from gpufence import cli
    from gpufence.node import children

    from . import event_loop

    _reopen_streams()
    sys.argv = argv
    Path("/proc/self/comm").write_text("gpufence")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    children.inherited_environment = lambda: dict(os.environ)  # /proc has the server's
    if argv[1:2] == ["daemon"]:
        event_loop.forbid_stalls()
    try:
        cli.main()
    except SystemExit as end:
        return end.code or 0
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


_old_streams = []  # kept, so that none is closed


def _reopen_streams():
    _old_streams.extend((sys.stdin, sys.stdout, sys.stderr))
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
