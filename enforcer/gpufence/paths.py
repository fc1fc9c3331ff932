"""Where gpufence keeps things. The HTCondor wrapper knows SOCKET, MODE and FAILURE too."""

from pathlib import Path

CONFIG = Path("/etc/gpufence/gpufence.toml")
PINS = Path("/sys/fs/bpf/gpufence")

RUN = Path("/run/gpufence")
SOCKET = RUN / "socket"
LOCK = RUN / "daemon.pid"
LEDGER = RUN / "ledger.json"
MODE = RUN / "mode"  # enforce, audit or disarmed: what hooks need while the daemon is down
FAILURE = RUN / "failure"  # why the daemon last failed to start
