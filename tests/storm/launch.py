"""Starts a storm on a new simulated node, from outside."""

import json
import os
import sys
import sysconfig

from gpufence.sim.hardware import LIBRARIES
from support.node import TESTS, Node

from .jobs import MINORS, SLOW_DISK
from .service import LOG
from .tools import STARTD

CONFIGURATION = """
log_megabytes = 2
exempt_users = ["root", "condor", "carol"]
[handover]
grace_seconds = 0.2
"""


def storm(seed, leases, bug=None):
    """Its report, with the daemon's log."""
    with Node(len(MINORS)) as node:
        assert node.opens() == set(MINORS)
        for program in ("enter", "job", "starter"):
            node.compile(f"storm/{program}.c")
        directory = LIBRARIES / "libnss_standin.so.2"
        node.output("cc", "-shared", "-fPIC", "-o", directory, TESTS / "support/directory.c")
        node.write("/etc/nsswitch.conf", "passwd: files standin\ngroup: files\n")
        serve = f"from support.faults import close_slowly; close_slowly({SLOW_DISK!r})"
        node.start(sys.executable, "-c", serve).await_output("mounted")
        node.configure(CONFIGURATION)
        node.output("install", "-D", os.path.realpath(sys.executable), STARTD)
        # Python finds its packages by its first argument, and the daemon a startd by its file.
        driver = node.start(
            *("bash", "-c", 'exec -a "$0" "$@"', sys.executable, STARTD),
            *("-c", "from storm.driver import main; main()", json.dumps([seed, leases, bug])),
            env={"LD_LIBRARY_PATH": f"{LIBRARIES}:{sysconfig.get_config_var('LIBDIR')}"},
        ).wait(timeout=3600 + leases)
        assert driver.returncode == 0, driver.stderr
        return json.loads(driver.stdout) | {"log": node.read(LOG) + driver.stderr}
