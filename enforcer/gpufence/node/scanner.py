"""The daemon's child that scans for holders: a line of JSON in, a line of JSON out."""

import json
import os
import signal
import sys
import time
from dataclasses import asdict

from ..errors import describe
from .holders import Scanner


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the daemon, and we end with it
    scanner = Scanner()
    for line in sys.stdin:
        began = time.process_time()
        answer: dict[str, object]
        try:
            devices = {(major, minor) for major, minor in json.loads(line)}
            holders = [asdict(holder) for holder in scanner.scan(devices)]
            answer = {"holders": holders, "cpu_seconds": time.process_time() - began}
        except OSError as error:
            answer = {"error": describe(error)}
        try:
            print(json.dumps(answer), flush=True)
        except BrokenPipeError:
            break
    os._exit(0)  # without waiting for stuck threads
