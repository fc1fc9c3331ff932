"""A real one-node HTCondor pool on a simulated node, with only loopback for a network."""

import itertools
import re

from .node import BIN, GPUFENCE, PROBE, TESTS, WRAPPER, Node, opened, until

ROOT = "/run/htcondor"
POOL = "/run/pool"
_PATH = f"{BIN}:{ROOT}/usr/bin:{ROOT}/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
VERSIONS = ("23", "25")
DISCOVERY = "MACHINE_RESOURCE_INVENTORY_GPUs = $(LIBEXEC)/condor_gpu_discovery -simulate:2,4"

_CONFIGURATION = f"""
RELEASE_DIR = {ROOT}/usr
LIB = $(RELEASE_DIR)/lib/condor
LIBEXEC = $(RELEASE_DIR)/libexec/condor
LOCAL_DIR = {POOL}
RUN = {POOL}/run
LOCK = {POOL}/lock
LOCAL_CONFIG_DIR = {POOL}/config.d
REQUIRE_LOCAL_CONFIG_FILE = false
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD

# Touch nothing outside the node.
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
ENABLE_KERNEL_TUNING = false
MAIL = /bin/true
DOCKER =
JAVA =
CONDOR_HOST = 127.0.0.1
NETWORK_INTERFACE = 127.0.0.1
ENABLE_IPV6 = false

UID_DOMAIN = test
TRUST_UID_DOMAIN = true
FILESYSTEM_DOMAIN = test
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
FS_LOCAL_DIR = /dev/shm
LOCAL_DISK_LOCK_DIR = /dev/shm/locks
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = condor@* root@*
ALLOW_NEGOTIATOR = condor@* root@*
ALLOW_ADMINISTRATOR = condor@* root@*
SEC_ADMINISTRATOR_AUTHENTICATION = REQUIRED

NUM_CPUS = 8
MEMORY = 8192
NUM_SLOTS_TYPE_1 = 1
SLOT_TYPE_1 = 100%
SLOT_TYPE_1_PARTITIONABLE = true
{DISCOVERY} -properties -extra
ENVIRONMENT_FOR_AssignedGPUs = GPU_DEVICE_ORDINAL=/(CUDA|OCL)// CUDA_VISIBLE_DEVICES=/CUDA//
ENVIRONMENT_VALUE_FOR_UnAssignedGPUs = 10000
# Off unless a test says so: every denial must be gpufence's.
STARTER_HIDE_GPU_DEVICES = false

# Be quick.
RUNBENCHMARKS = false
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MIN_INTERVAL = 1
SCHEDD_INTERVAL = 2
SCHEDD_MIN_INTERVAL = 1
UPDATE_INTERVAL = 2
MachineMaxVacateTime = 2
JOB_DEFAULT_REQUESTMEMORY = 64
JOB_DEFAULT_REQUESTDISK = 1024
CONDOR_Q_ONLY_MY_JOBS = false
"""

# Or the schedd may run it on the claim of its user's last job, whose slot has that job's GPUs.
_NO_SLOT_WITH_GPUS = "requirements = TARGET.PartitionableSlot =?= true || (TARGET.GPUs ?: 0) == 0"

# The job reports what the startd gave it, and can be made to wait for the test.
_PRELUDE = f"""#!/bin/sh
PATH=/usr/sbin:/usr/bin:/sbin:/bin
probe() {{ {PROBE} "$@"; }}
pause() {{ echo "paused $1"; until [ -e "@DIRECTORY@/go-$1" ]; do sleep 0.05; done; }}
echo "assigned=$_CONDOR_AssignedGPUs"
echo "visible=${{CUDA_VISIBLE_DEVICES-unset}}"
"""


class Pool(Node):
    def __init__(self, version, site="", gpus=4):
        unpacked = TESTS.parent / "build" / f"htcondor-{version}"
        assert unpacked.is_dir(), f"{unpacked} is missing: run `make test`"
        super().__init__(gpus)
        self.version = version
        self.environment = {"PATH": _PATH}
        self.master = None
        self._numbers = itertools.count()
        self.sh(f"""
            ip link set lo up
            hostname localhost
            mkdir -p {ROOT} {POOL}/config.d
            mount --bind -o ro '{unpacked}' {ROOT}
            cd {POOL}
            install -d -o condor -g condor log spool execute run lock
        """)
        self.write("/etc/hosts", "127.0.0.1 localhost\n")
        self.write("/etc/condor/condor_config", _CONFIGURATION)
        self.write(f"{POOL}/config.d/50-site", site)

    def tool(self, *argv, **options):
        return self.output(*argv, env=self.environment, **options)

    def integrate(self):
        lines = self.tool(GPUFENCE, "integrate", "htcondor")
        lines = lines.replace(str(BIN.resolve() / "gpufence-htcondor-wrapper"), WRAPPER)
        self.write(f"{POOL}/config.d/99-gpufence", lines)

    def start_condor(self):
        cgroup = self.cgroup("/system.slice/condor.service/leaf")
        self.master = self.start("condor_master", "-f", env=self.environment, cgroup=cgroup)
        for daemon in ("-startd", "-schedd"):
            ask = ("condor_status", daemon, "-af", "Name")
            until(
                lambda ask=ask: self.run(*ask, env=self.environment).stdout,
                f"the {daemon[1:]}",
                120,
            )
        assert f"Version: {self.version}." in self.tool("condor_version")

    def start_fenced(self):
        self.integrate()
        self.start_daemon()
        self.start_condor()
        return self

    def submit(self, script="probe", user="alice", gpus=1, extra="", files=None):
        directory = f"{POOL}/jobs/{next(self._numbers)}"
        description = f"""
            executable = job.sh
            initialdir = {directory}
            should_transfer_files = NO
            output = out
            error = err
            log = log
            {f"request_gpus = {gpus}" if gpus else _NO_SLOT_WITH_GPUS}
            {extra}
            queue
        """
        files = {"job.sh": _PRELUDE + script, "submit": description, **(files or {})}
        for name, content in files.items():
            self.write(f"{directory}/{name}", content.replace("@DIRECTORY@", directory), 0o755)
        self.sh(f"chown -R {user}: {directory}")
        terse = self.tool("sh", "-c", f"cd {directory} && condor_submit -terse submit", user=user)
        return Job(self, terse.split()[0], directory)

    def drain(self):
        """Leaves the pool as a test expects to find it."""
        if self.daemon and not self.daemon.running:
            self.start_daemon()
        self.run("condor_rm", "-all", env=self.environment)
        until(lambda: not self.tool("condor_q", "-af", "ClusterId"), "an empty queue", 90)
        until(lambda: not self.daemon or not self.leases(), "the last lease to end")

    def without_then_with_guard(self, attempt):
        """What an attempt gives on the disarmed node, and then on the armed one."""
        self.output(GPUFENCE, "disarm")
        unguarded = attempt()
        self.drain()
        self.stop_daemon()
        self.start_daemon()
        return unguarded, attempt()


class Job:
    def __init__(self, pool, job_id, directory):
        self.pool, self.id, self.directory = pool, job_id, directory

    def file(self, name):
        path = f"{self.directory}/{name}"
        return self.pool.read(path) if self.pool.exists(path) else ""

    def await_text(self, name, text):
        try:
            until(lambda: text in self.file(name), f"{text!r} in job {self.id}'s {name}", 120)
        except AssertionError:
            print(self.file("log"), self.file("out"), self.file("err"), sep="\n")
            print(self.pool.run("sh", "-c", f"tail -n 30 {POOL}/log/Start*").stdout)
            raise
        return self

    def paused(self, step=1):
        return self.await_text("out", f"paused {step}")

    def resume(self, step=1):
        self.pool.write(f"{self.directory}/go-{step}", "")
        return self

    def finished(self, code=0):
        self.await_text("log", "Job terminated")
        assert f"(return value {code})" in self.file("log"), self.file("out") + self.file("err")
        return self

    def value(self, name):
        return re.search(rf"^{name}=(.*)$", self.file("out"), re.M)[1]

    @property
    def opened(self):
        return opened(self.file("out"))

    @property
    def minors(self):
        """Those of the GPUs that the startd gave it, worked out without gpufence."""
        minor_of = {"a0": 2, "b1": 3, "c2": 0, "d3": 1, "0": 2, "1": 3, "2": 0, "3": 1}
        ids = self.value("assigned").split(",")
        return {minor_of[each.removeprefix("GPU-").removeprefix("CUDA")[:2]] for each in ids}
