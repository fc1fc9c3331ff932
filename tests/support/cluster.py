"""A real Slurm cluster in a guest. Each slurmd has a simulated node, and its own gpufence."""

import itertools
import json
import os
import re
import signal

from gpufence.schedulers.slurm.integrate import integrate as integration

from .guest import Guest, GuestNode, eventually
from .node import BIN, GPUFENCE, PROBE, opened

VERSIONS = os.environ.get("SLURM_VERSIONS", "24 26").split()
SHARED = "/srv/slurm"
ETC = f"{SHARED}/etc"
ALL_FILES = "Name=gpu File=/dev/nvidia[0-3]"
PROLOG, EPILOG, HEALTH_CHECK = (
    f"{BIN}/gpufence-slurm-{name}" for name in ("prolog", "epilog", "healthcheck")
)

_CONFIGURATION = f"""
ClusterName=lab
SlurmctldHost=lab(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={SHARED}/munge/socket,cred_expire=10
StateSaveLocation={SHARED}/state
SlurmdSpoolDir={SHARED}/spool/%n
SlurmctldLogFile={SHARED}/log/slurmctld
SlurmdLogFile={SHARED}/log/%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
MessageTimeout=60
BatchStartTimeout=120
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
# Be quick.
SchedulerType=sched/builtin
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1,requeue_delay=1
KillWait=2
# Tests of the health check run it themselves, or ask for more.
HealthCheckInterval=3600
"""
_CGROUP_CONFIGURATION = "CgroupPlugin=cgroup/v2\nIgnoreSystemd=yes\n"

# For a job's script. Each task of a step reports for itself.
_REPORT = f'echo "$({PROBE}) visible=${{CUDA_VISIBLE_DEVICES-unset}}"'
REPORT = f"{SHARED}/report"
_PRELUDE = f"""#!/bin/sh
probe() {{ {PROBE} "$@"; }}
report={REPORT}
pause() {{ echo "paused $1"; until [ -e "@DIRECTORY@/go-$1" ]; do sleep 0.2; done; }}
"""


def reports(output):
    """For each `$report`: the minors that it opened, and its CUDA_VISIBLE_DEVICES."""
    lines = re.findall(r"^(opened:.*) visible=(.*)$", output, re.M)
    return [(opened(line)[0], visible) for line, visible in lines]


class Host(GuestNode):
    def __init__(self, cluster, name, gpus):
        super().__init__(cluster, gpus)
        self.cluster, self.name, self.gpus = cluster, name, gpus
        self._starts = itertools.count()  # slurmd may leave its cgroup unfit to hold the next
        self.delegate("/")
        self.delegate("/system.slice")

    def start_slurmd(self, *options, by_systemd=True):
        service = self.cgroup(f"/system.slice/slurmd.service{next(self._starts) or ''}")
        named = () if self.name == "lab" else ("-N", self.name)
        environment = {"INVOCATION_ID": "1"} if by_systemd else {}
        self.start("/usr/sbin/slurmd", *named, *options, env=environment, cgroup=service)
        eventually(lambda: self.exists("/run/slurmd.pid"), "slurmd")

    def stop_slurmd(self):
        if self.exists("/run/slurmd.pid"):
            pid = int(self.read("/run/slurmd.pid"))
            self.call(os.kill, pid, signal.SIGTERM)
            eventually(lambda: not self.is_alive(pid), "slurmd to stop")
            self.sh("rm -f /run/slurmd.pid")

    def reload(self, text):
        """By the command, which also brings the change to Slurm."""
        self.configure(text)
        return self.output(GPUFENCE, "reload")

    def show(self, field):
        text = self.cluster.output("scontrol", "show", "node", self.name)
        found = re.search(rf"^\s*{field}=(.*)", text, re.M)
        return found[1] if found else ""

    @property
    def drain_reason(self):
        return self.show("Reason").rpartition(" [")[0] if "DRAIN" in self.show("State") else None

    def await_drain(self):
        return eventually(lambda: self.drain_reason, f"{self.name} to drain")

    def check_health(self):
        self.output(HEALTH_CHECK, env={"SLURMD_NODENAME": self.name})
        return self.drain_reason

    def await_resumed(self):
        eventually(lambda: not self.check_health(), f"{self.name} to be resumed")

    def await_no_job_cgroup(self):
        """Of those that Prolog made. Slurm now and then leaves one of its own behind."""
        records = map(json.loads, self.read("/var/log/gpufence/audit.jsonl").splitlines())
        made = {each["cgroup"] for each in records if each.get("cgroup")}
        assert made
        for cgroup in made:
            eventually(lambda c=cgroup: not self.exists(f"/sys/fs/cgroup{c}"), f"{cgroup} to go")

    def findings(self):
        report = self.check("verify")
        assert not report["unchecked"]
        return {each["kind"]: each["message"] for each in report["findings"]}

    def await_no_lease(self):
        eventually(lambda: not self.leases(), "the leases to end")

    def processes_of(self, user):
        return self.run("pgrep", "--runstates", "D,R,S,T", "-U", user).stdout.split()

    def kill_slurmstepds(self, job):
        self.output(
            "kill", "-9", *self.output("pgrep", "-f", rf"^slurmstepd: \[{job.id}\.").split()
        )


class Cluster(Guest):
    def __init__(self, version, emulated, **gpus_by_host):
        super().__init__(f"slurm-{version}", emulated)
        self.version = version
        self._numbers = itertools.count()
        self._controller = None
        self.script("report", _REPORT)
        self.sh(f"""
            for program in /usr/sbin/*-wlm; do ln -s $program ${{program%-wlm}}; done
            mkdir -p {ETC} {SHARED}/munge
            rm -rf /etc/slurm; ln -s {ETC} /etc/slurm
            cd {SHARED}/munge
            (umask 077; head -c 64 /dev/urandom >key)
            munged --force --key-file $PWD/key --socket $PWD/socket --log-file $PWD/log \\
                --pid-file $PWD/pid --seed-file $PWD/seed
        """)
        self.hosts = [Host(self, name, gpus) for name, gpus in gpus_by_host.items()]

    def set_up(self, site="", gres=ALL_FILES, offer="gpu:4", cgroup="", integrate=True):
        """Stops Slurm, and writes its configuration afresh."""
        self.stop()
        kinds = ",".join(dict.fromkeys(each.partition(":")[0] for each in offer.split(",")))
        nodes = "".join(
            f"NodeName={host.name} NodeHostname=lab NodeAddr=127.0.0.1 Port={17001 + number} "
            f"CPUs=8 RealMemory=1000 {f'Gres={offer}' if host.gpus else ''}\n"
            for number, host in enumerate(self.hosts)
        )
        with_gpus = ",".join(host.name for host in self.hosts if host.gpus)
        gres = "".join(f"NodeName={with_gpus} {line.strip()}\n" for line in gres.splitlines())
        self.sh(f"cd {SHARED}; rm -rf spool log jobs; mkdir -p state spool log jobs")
        self.write(f"{ETC}/slurm.conf", f"{nodes}GresTypes={kinds}\n{_CONFIGURATION}{site}\n")
        self.write(f"{ETC}/gres.conf", gres)
        self.write(f"{ETC}/cgroup.conf", f"{_CGROUP_CONFIGURATION}{cgroup}\n")
        if integrate:
            self.integrate()
        return self

    def script(self, name, text):
        self.write(f"{SHARED}/{name}", f"#!/bin/sh\n{text}\n", 0o755)
        return f"{SHARED}/{name}"

    def replace(self, old, new):
        text = self.read(f"{ETC}/slurm.conf")
        assert old in text
        self.write(f"{ETC}/slurm.conf", text.replace(old, new))
        return self

    def append(self, lines):
        self.write(f"{ETC}/slurm.conf", f"{self.read(f'{ETC}/slurm.conf')}{lines}\n")

    def integrate(self):
        self.append(self.call(integration).configuration)

    def start_controller(self, *options):
        self._controller = self.start("/usr/sbin/slurmctld", "-D", *options)
        eventually(lambda: "is UP" in self.run("scontrol", "ping").stdout, "slurmctld")

    def stop_controller(self):
        if self._controller:
            self._controller.signal(signal.SIGTERM)
            self._controller.wait()
            self._controller = None

    def launch(self, *slurmd_options, **how):
        self.start_controller("-c", "-i")
        for host in self.hosts:
            host.start_slurmd(*slurmd_options, **how)
        return self.await_idle()

    def stop(self):
        if self._controller:
            self.cancel_all()
        for host in self.hosts:
            host.stop_slurmd()
        self.stop_controller()

    def reconfigure(self):
        """Returns once each slurmd has taken it in."""

        def loads(host):
            log = self.read(f"{SHARED}/log/{host.name}")
            return len(re.findall("slurmd started on|Message aggregation|CPU frequency", log))

        before = [loads(host) for host in self.hosts]
        self.output("scontrol", "reconfigure")
        for host, count in zip(self.hosts, before, strict=True):
            eventually(lambda h=host, c=count: loads(h) > c, f"{host.name} to reconfigure")

    def await_idle(self):
        def is_idle():
            return set(self.output("sinfo", "-hN", "-o", "%T").split()) == {"idle"}

        eventually(is_idle, "idle nodes")
        return self

    def cancel_all(self):
        self.output("scancel", "--partition=low")
        self.output("scancel", "--partition=high")
        eventually(lambda: not self.output("squeue", "-h"), "an empty queue")

    def print_logs(self):
        for host in self.hosts:
            print(host.name, host.daemon.peek().stderr[-3000:] if host.daemon else "no daemon")
        logs = f"tail -n 25 {SHARED}/log/* {SHARED}/jobs/*/out*"
        print(self.run("sh", "-c", logs).stdout)

    def submit(self, script, *options, user="alice", host="n1"):
        directory = f"{SHARED}/jobs/{next(self._numbers)}"
        self.write(f"{directory}/script", f"{_PRELUDE}{script}\n".replace("@DIRECTORY@", directory))
        self.call(os.chmod, directory, 0o777)
        common = ("--parsable", "--chdir", directory, "--output", "out", "--open-mode=append")
        where = ("--nodelist", host) if host else ()
        job_id = self.output("sbatch", *common, *where, *options, f"{directory}/script", user=user)
        return Job(self, job_id.strip(), directory)


class Job:
    def __init__(self, cluster, job_id, directory):
        self.cluster, self.id, self.directory = cluster, job_id, directory

    @property
    def output(self):
        path = f"{self.directory}/out"
        text = self.cluster.read(path) if self.cluster.exists(path) else ""
        # 22.05's ends by moving to the root cgroup, and complains that a node's takes no process.
        return re.sub(r"(?m)^slurmstepd\S*: error: .*cgroup.*\n", "", text)

    @property
    def reports(self):
        return reports(self.output)

    def field(self, name):
        text = self.cluster.output("squeue", "-h", "-t", "all", "-j", self.id, "-O", f"{name}:200")
        return text.strip()

    def await_state(self, *states):
        eventually(lambda: self.field("State") in states, f"job {self.id} to be {states}")
        return self

    def paused(self, number=1, times=1):
        text = f"paused {number}"
        eventually(lambda: self.output.count(text) >= times, f"job {self.id} to pause")
        return self

    def resume(self, number=1):
        self.cluster.write(f"{self.directory}/go-{number}", "")
        return self

    def finished(self):
        self.await_state("COMPLETED", "FAILED", "CANCELLED")
        assert self.field("State") == "COMPLETED", self.output
        return self
