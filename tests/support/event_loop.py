"""Catches a daemon that does on its event loop what can stall, or what a job can make long."""

import functools
import os
import pwd
import subprocess
import threading
import traceback

from gpufence import paths
from gpufence.node import cgroups, freezer, linux, processes
from gpufence.node.inventory import nvidia
from gpufence.trail import writer

from .agent import COMPLAINTS

_CAN_STALL = {
    cgroups: ["_walk"],
    cgroups.Hierarchy: ["descendants"],
    freezer: ["frozen"],
    processes: ["everyone", "children"],
    pwd: ["getpwnam", "getpwuid"],
    linux: ["uid_of"],
    writer: ["append"],
    os: ["fsync"],
    nvidia: ["read_information", "identities"],
    subprocess: ["run"],
}


def forbid_stalls():
    """From when the daemon listens, each such call leaves a complaint that fails the test."""

    def watched(function):
        @functools.wraps(function)
        def call(*arguments, **options):
            if threading.current_thread() is threading.main_thread() and paths.SOCKET.exists():
                with open(COMPLAINTS, "a") as file:
                    traceback.print_stack(limit=8, file=file)
            return function(*arguments, **options)

        return call

    for owner, names in _CAN_STALL.items():
        for name in names:
            setattr(owner, name, watched(getattr(owner, name)))
