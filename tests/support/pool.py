"""A real one-node HTCondor pool on a simulated node, with only loopback for a network."""

import contextlib
import itertools
import re

from .node import BIN, GPUFENCE, HOOKS, PROBE, TESTS, Node, opened, until

ROOT = "/run/htcondor"
POOL = "/run/pool"
_PATH = f"{BIN}:{ROOT}/usr/bin:{ROOT}/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
OUR_LINES = f"{POOL}/config.d/99-gpufence"
VERSIONS = ("23", "25")
DISCOVERY = "MACHINE_RESOURCE_INVENTORY_GPUs = $(LIBEXEC)/condor_gpu_discovery -simulate:2,4"

STATIC_SLOTS = """
    SLOT_TYPE_1_PARTITIONABLE = false
    NUM_SLOTS_TYPE_1 = 2
    SLOT_TYPE_1 = cpus=1, GPUs=2
"""
CHECKPOINTING = "checkpoint_exit_code = 85\nshould_transfer_files = YES"
# It probes before and after. An adopted job is denied until the daemon has followed it.
RESTARTS_ONCE = """
    cd @DIRECTORY@
    if [ -e go-1 ]; then
        for _ in $(seq 300); do probe | grep -q '[0-9]' && break; sleep 0.1; done
        probe >>probes; exit
    fi
    probe >>probes; pause 1; exit 85
"""
# For a job's script. Without the guard it holds one GPU, which may not be its own.
HOLD_A_GPU = "exec 9<>/dev/nvidia$(probe | sed 's/.* //')"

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

SSH_TO_JOB_SSHD = {ROOT}/usr/sbin/sshd
SSH_TO_JOB_SSH = {ROOT}/usr/bin/ssh
SSH_TO_JOB_SSH_KEYGEN = {ROOT}/usr/bin/ssh-keygen
SSH_TO_JOB_SSHD_CONFIG_TEMPLATE = {POOL}/sshd_config

# Be quick.
SSH_TO_JOB_SSH_KEYGEN_ARGS = "-N '' -C '' -q -f %f -t ecdsa"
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

_SSHD_CONFIGURATION = f"""
HostKey _INSERT_HOST_KEY_
AuthorizedKeysFile _INSERT_AUTHORIZED_KEYS_FILE_
StrictModes no
SshdSessionPath {ROOT}/usr/lib/openssh/sshd-session
SshdAuthPath {ROOT}/usr/lib/openssh/sshd-auth
"""

# Or the schedd may run it on the claim of its user's last job, whose slot has that job's GPUs.
_NO_SLOT_WITH_GPUS = "requirements = TARGET.PartitionableSlot =?= true || (TARGET.GPUs ?: 0) == 0"

# The job reports what the startd gave it, and can be made to wait for the test.
_PRELUDE = f"""#!/bin/sh
PATH=/usr/sbin:/usr/bin:/sbin:/bin
probe() {{ {PROBE} "$@"; }}
pause() {{ echo "paused $1"; until [ -e "@DIRECTORY@/go-$1" ]; do sleep 0.05; done; }}
echo "pid=$$"
echo "assigned=$_CONDOR_AssignedGPUs"
echo "visible=${{CUDA_VISIBLE_DEVICES-unset}}"
"""


class Pool(Node):
    def __init__(self, version, site="", gpus=4):
        unpacked = TESTS.parent / "build" / f"htcondor-{version}"
        assert unpacked.is_dir(), f"{unpacked} is missing: run `make test`"
        super().__init__(gpus)
        self.sh(f"mkdir {ROOT}; mount --bind -o ro '{unpacked}' {ROOT}")
        self.set_up(version, site)

    def set_up(self, version, site):
        """For an HTCondor whose files are below ROOT."""
        self.version = version
        self.environment = {"PATH": _PATH}
        self.master = None
        self._numbers = itertools.count()
        self.sh(f"""
            ip link set lo up
            hostname localhost
            mkdir -p {POOL}/config.d
            cd {POOL}
            install -d -o condor -g condor log spool execute run lock
        """)
        self.write(f"{POOL}/sshd_config", _SSHD_CONFIGURATION)
        self.write("/etc/hosts", "127.0.0.1 localhost\n")
        self.write("/etc/condor/condor_config", _CONFIGURATION)
        self.write(f"{POOL}/config.d/50-site", site)

    def __exit__(self, failure=None, *_):
        try:
            if failure is AssertionError:
                self.print_logs()
        finally:
            super().__exit__()

    def wait_for(self, condition, what):
        return until(condition, what, 120)

    def print_logs(self):
        print(self.daemon.peek().stderr if self.daemon else "no daemon")
        print(self.run("sh", "-c", f"tail -n 30 {POOL}/log/Start* {POOL}/jobs/*/[loe]??").stdout)

    def tool(self, *argv, **options):
        return self.output(*argv, env=self.environment, **options)

    def integrate(self):
        lines = self.tool(GPUFENCE, "integrate", "htcondor")
        lines = lines.replace(f"{BIN.resolve()}/", f"{HOOKS}/")
        self.write(OUR_LINES, lines)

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

    def start_daemon(self, *prefix, **options):
        """With no more than the systemd unit leaves it."""
        unit = (TESTS.parent / "packaging/systemd/gpufence.service").read_text()
        kept = ",".join(f"+{name.lower()}" for name in re.findall(r"\bCAP_(\w+)", unit))
        limits = ("setpriv", "--no-new-privs", f"--bounding-set=-all,{kept}")
        return super().start_daemon(*(prefix or limits), **options)

    def start_fenced(self):
        self.integrate()
        self.start_daemon()
        self.start_condor()
        self.await_ad("GpufenceReady", "true")
        return self

    def ad(self, attribute):
        """As the collector has it, for the first slot."""
        ask = (
            "condor_status",
            "-af",
            attribute,
            "-constraint",
            "SlotID == 1 && DynamicSlot =!= true",
        )
        return self.tool(*ask).strip()

    def await_ad(self, attribute, value):
        until(lambda: self.ad(attribute) == value, f"{attribute} to be {value!r}", 90)

    def await_idle(self):
        until(
            lambda: set(self.tool("condor_status", "-af", "State").split()) == {"Unclaimed"},
            "free slots",
            90,
        )

    @property
    def cron_job(self):
        return int(self.output("pgrep", "--oldest", "--full", "--", "--startd-cron$"))

    def pid_of(self, daemon):
        return int(self.output("pgrep", "--oldest", "--exact", f"condor_{daemon}"[:15]))

    @contextlib.contextmanager
    def stalled(self, *pids):
        self.output("kill", "-STOP", *pids)
        try:
            yield
        finally:
            self.run("kill", "-CONT", *pids)

    def submit(self, script="probe", user="alice", gpus=1, extra="", files=None, schedd=None):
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
        command = (
            f"cd {directory} && condor_submit {f'-name {schedd}' if schedd else ''} -terse submit"
        )
        terse = self.tool("sh", "-c", command, user=user)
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
        self.pool.wait_for(lambda: text in self.file(name), f"{text!r} in job {self.id}'s {name}")
        return self

    def paused(self, step=1):
        self.pool.wait_for(
            lambda: f"paused {step}" in self.file("out") or "Job was held" in self.file("log"),
            f"job {self.id} to pause",
        )
        assert f"paused {step}" in self.file("out"), self.file("log")
        return self

    def resume(self, step=1):
        self.pool.write(f"{self.directory}/go-{step}", "")
        return self

    def finished(self, code=0):
        self.await_text("log", "Job terminated")
        assert f"(return value {code})" in self.file("log"), self.file("out") + self.file("err")
        return self

    def refused(self, reason):
        """It went back to the queue before its first instruction."""
        self.await_text("log", "Job was evicted")
        assert re.search(f"gpufence: cannot fence this job: .*{reason}", self.file("log")), (
            self.file("log")
        )
        assert "Job terminated" not in self.file("log") and "assigned=" not in self.file("out")
        return self

    @property
    def starts(self):
        return self.file("log").count("Job executing")

    @property
    def starter(self):
        return self.pool.parent_of(self.value("pid"))

    def never_again(self):
        """Once evicted, it stays in the queue."""
        self.pool.tool("condor_qedit", self.id, "Requirements", "false")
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
