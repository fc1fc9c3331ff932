"""`verify`, `doctor` and a change of mode, beside a real cluster."""

from support.cluster import EPILOG, ETC
from support.node import ALL, GPUFENCE

# Lines for the end of slurm.conf, each with the finding that it brings on.
TRAPS = [
    ("PrologFlags=Alloc,NoHold", "no-contain"),
    ("ProctrackType=proctrack/linuxproc", "no-job-cgroups"),
    ("SlurmdUser=alice", "not-root"),
    ("TaskProlog=/bin/true", "no-hook"),
    ("HealthCheckProgram=/bin/true", "no-hook"),
    ("HealthCheckInterval=0", "no-health-check"),
    ("HealthCheckNodeState=ALLOC", "no-health-check"),
    (f"Epilog={EPILOG}", "hook-twice"),
    ("TaskProlog=/gone/gpufence-slurm-taskprolog", "unreachable-hook"),
    ("NodeName=other Gres=gpu:no_consume:1", "no-gpu-ids"),
]


def test_doctor_names_each_trap_and_its_line_mends_it(cluster, n1):
    cluster.set_up(integrate=False)
    assert set(n1.check("doctor")["kinds"]) == {"no-contain", "no-hook"}
    cluster.integrate()
    sound = cluster.read(f"{ETC}/slurm.conf")
    for line, kind in TRAPS:
        cluster.write(f"{ETC}/slurm.conf", f"{sound}{line}\n")
        [finding] = n1.check("doctor")["findings"]
        assert finding["kind"] == kind, line
        if finding["fix"].partition("=")[0] == line.partition("=")[0]:
            cluster.append(finding["fix"])
            n1.check("doctor", code=0)

    cluster.output("cp", EPILOG, ETC)
    cluster.write(f"{ETC}/slurm.conf", sound.replace(EPILOG, f"{ETC}/gpufence-slurm-epilog"))
    assert "is a copy" in n1.check("doctor")["found"]["unreachable-hook"]["message"]

    cluster.write(f"{ETC}/slurm.conf", f"Prolog=/bin/true\n{sound}")
    assert "hook-order" in n1.check("doctor", code=0)["found"]
    n1.configure('exempt_cgroups = ["/system.slice"]')
    assert n1.check("doctor")["kinds"] == ["escapable-exemption"]


def test_doctor_on_a_running_node(cluster, n1):
    cluster.set_up(gres="Name=gpu File=/dev/nvidia[0-2]", offer="gpu:3").launch()
    cluster.submit("exec 9<>/dev/nvidia0; pause 1", "--gres=gpu:1").paused()
    assert "GPU 1 (GPU-b1223334)" in n1.check("doctor", code=0)["found"]["not-offered"]["message"]


def test_native_isolation_is_audited_with_no_guard_and_no_daemon(cluster, n1):
    n1.stop_daemon()
    n1.output(GPUFENCE, "disarm")
    some = {"gres": "Name=gpu File=/dev/nvidia[0-2]", "offer": "gpu:3"}
    cluster.set_up(**some, cgroup="ConstrainDevices=yes", integrate=False).launch()
    job = cluster.submit("probe; pause 1", "--gres=gpu:1").paused()
    report = n1.check("verify", "--job", job.id, code=1)
    assert report["can_open"] == ["/dev/nvidia0", "/dev/nvidia3"] and "opened: 0 3" in job.output
    assert report["reasons"]["/dev/nvidia1"] == "another device program denies it"
    message = report["found"]["open-without-lease"]["message"]
    assert "can open /dev/nvidia3, " in message and message.endswith("Slurm does not give it")


def test_a_rollout_from_audit_to_enforce_disturbs_no_job(cluster, n1):
    n1.reload('mode = "audit"')
    cluster.set_up().launch()
    watched = cluster.submit("pause 1; srun $report", "--gres=gpu:1").paused()
    plain = cluster.submit("pause 1; $report", user="bob").paused()
    n1.reload("")
    fenced = cluster.submit("$report", "--gres=gpu:1", user="bob").finished()
    assert fenced.reports == [({1}, "0")] and n1.findings() == {} and n1.drain_reason is None
    assert watched.resume().finished().reports == [(ALL, "0")]
    assert plain.resume().finished().reports == [(set(), "unset")]
