"""Where gpufence keeps things. The hooks have their own copies of those that they read."""

from pathlib import Path

CONFIG = Path("/etc/gpufence/gpufence.toml")
PINS = Path("/sys/fs/bpf/gpufence")

RUN = Path("/run/gpufence")
SOCKET = RUN / "socket"
LOCK = RUN / "daemon.pid"
LEDGER = RUN / "ledger.json"
MODE = RUN / "mode"  # what hooks need while the daemon is down
LEASED_CGROUPS = RUN / "leased-cgroups"  # their ids, for a job that lands in a reused one
FAILURE = RUN / "failure"  # why the daemon last failed to start
PROGRAM = RUN / "program.json"  # which program the daemon gave the guard, and what that fences
DENIALS = RUN / "denials.json"  # the kernel's counts, as far as the audit trail has them
DRIVER_FILES = RUN / "driver-files.json"  # what the driver last said of each GPU
UNFENCED = RUN / "unfenced"  # hooks have passed jobs through, and nobody has adopted them yet
RUN_CGROUPS = RUN / "run-cgroups"  # the cgroups that the daemon made, and so must remove
SPARED_CONTAINERS = RUN / "spared-containers.json"  # exempt users are still exempt in these

STATE = Path("/var/lib/gpufence")
SETTINGS = STATE / "settings.json"  # the last that were in force
QUARANTINES = STATE / "quarantines.json"  # admins' own, which outlive a reboot
EXEMPT_USERS = STATE / "exempt-users.json"  # the user directory's last answers

LOGS = Path("/var/log/gpufence")
AUDIT_LOG = LOGS / "audit.jsonl"
DENIAL_LOG = LOGS / "denials.jsonl"  # apart, so that nothing that a user repeats displaces a lease
