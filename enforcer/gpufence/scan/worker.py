"""The daemon's child that scans for holders: a line of JSON in, a line of JSON out."""

import json
import os
import signal
import sys
import time

from gpufence_bpf.errors import BpfError

from ..errors import describe
from . import kernel
from .scanner import Scanner


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the daemon, and we end with it
    scanner, method = None, ""
    for line in sys.stdin:
        answer: dict[str, object]
        try:
            if scanner is None:
                iterators, method = kernel.choose()
                scanner = Scanner(iterators)
            began = time.process_time()
            devices = {(major, minor) for major, minor in json.loads(line)}
            holders = [vars(holder) for holder in scanner.scan(devices)]
            cpu_seconds = time.process_time() - began
            answer = {"holders": holders, "cpu_seconds": cpu_seconds, "method": method}
        except BpfError as error:
            answer = {"error": str(error)}
        except OSError as error:
            answer = {"error": describe(error)}
        try:
            print(json.dumps(answer), flush=True)
        except BrokenPipeError:
            break
    os._exit(0)  # without waiting for stuck threads
