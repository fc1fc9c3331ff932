"""Starts a storm on a new simulated node, from outside."""

import json
import os
import sys
import sysconfig

from support.node import Node

from .jobs import MINORS
from .origins import STARTD
from .service import LOG

CONFIGURATION = "log_megabytes = 2\n[handover]\ngrace_seconds = 0.2\n"


def storm(seed, leases, bug=None):
    """Its report, with the daemon's log."""
    with Node(len(MINORS)) as node:
        assert node.opens() == set(MINORS)
        node.compile("storm/job.c")
        node.compile("storm/starter.c")
        node.configure(CONFIGURATION)
        node.output("install", "-D", os.path.realpath(sys.executable), STARTD)
        # Python finds its packages by its first argument, and the daemon a startd by its file.
        driver = node.start(
            *("bash", "-c", 'exec -a "$0" "$@"', sys.executable, STARTD),
            *("-c", "from storm.driver import main; main()", json.dumps([seed, leases, bug])),
            env={"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")},
        ).wait(timeout=3600 + leases)
        assert driver.returncode == 0, driver.stderr
        return json.loads(driver.stdout) | {"log": node.read(LOG) + driver.stderr}
