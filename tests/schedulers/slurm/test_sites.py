"""The ways in which sites set Slurm up."""

import pytest

from support.cluster import EPILOG, ETC, PROLOG, SHARED
from support.node import GPUFENCE

TRACE = f"{SHARED}/jobs/trace"


def folder_of(host, job):
    [cgroup] = host.leases()[job.id]["cgroups"]
    return cgroup


def test_the_sites_own_programs_still_run_once_each(cluster, n1):
    def site(name, more=""):
        return cluster.script(f"site/{name}", f"echo {name} >>{TRACE}\n{more}")

    for name in ("prolog.d/1", "prolog.d/2"):
        site(name)
    task_prolog = site("task", 'echo "export SITE_SAW=$CUDA_VISIBLE_DEVICES"')
    lines = f"""
        Prolog={SHARED}/site/prolog.d/*
        Epilog={site("epilog")}
        TaskProlog={task_prolog}
        HealthCheckProgram={site("health")}
        PrologFlags=NoHold
    """
    cluster.set_up(lines, gres="Name=gpu File=/dev/nvidia[0,3]", offer="gpu:2", integrate=False)
    cluster.write(TRACE, "", 0o666)
    # In a file of their own, and from a second run.
    cluster.write(f"{ETC}/gpufence.conf", "")
    cluster.append("Include gpufence.conf")
    for _ in range(2):
        cluster.write(f"{ETC}/gpufence.conf", cluster.output(GPUFENCE, "integrate", "slurm"))
    cluster.launch()

    job = cluster.submit("$report; echo $SITE_SAW", "--gres=gpu:2").finished()
    assert job.output == "opened: 0 3 visible=1,0\n1,0\n"
    cluster.await_idle()
    trace = cluster.read(TRACE).split()
    assert "health" in trace
    assert [each for each in trace if each != "health"] == [
        *("prolog.d/2", "prolog.d/1", "task", "epilog")
    ]


def test_the_hooks_among_a_directory_of_site_scripts(cluster, n1):
    for name, hook in (("prolog", PROLOG), ("epilog", EPILOG)):
        cluster.script(f"{name}.d/10-site", f"echo {name} >>{TRACE}")
        cluster.output("ln", "-sf", hook, f"{SHARED}/{name}.d/90-gpufence")
    cluster.set_up(f"Prolog={SHARED}/prolog.d/*\nEpilog={SHARED}/epilog.d/*").launch()
    assert PROLOG not in cluster.read(f"{ETC}/slurm.conf")
    assert cluster.submit("$report", "--gres=gpu:1").finished().reports == [({0}, "0")]
    cluster.await_idle()
    assert cluster.read(TRACE).split() == ["prolog", "epilog"]


def test_a_site_prolog_that_fails_leaves_no_lease_and_its_drain_stays(cluster, n1):
    failing = cluster.script("failing", f"{PROLOG}; ls /run/gpufence/slurm >{TRACE}; exit 1")
    cluster.set_up().replace(PROLOG, failing).launch()
    job = cluster.submit("$report", "--gres=gpu:1")
    assert n1.await_drain() == "Prolog error" and cluster.read(TRACE)
    job.await_state("PENDING")
    n1.await_no_job_cgroup()
    assert n1.leases() == {} and n1.check_health() == "Prolog error"


def test_case_22_each_layout_of_cgroups(cluster, n1):
    layouts = {"": "/system.slice/n1_slurmstepd.scope/{}"}
    if cluster.version == "26":
        n1.delegate(n1.cgroup("/hpc.slice"))
        layouts["CgroupJobIdPaths=yes\nCgroupSlice=hpc.slice"] = "/hpc.slice/n1_slurmstepd.scope/{}"
    for setting, layout in layouts.items():
        job = cluster.set_up(cgroup=setting).launch().submit("$report; pause 1", "--gres=gpu:1")
        assert job.paused().reports == [({0}, "0")]
        is_by_sluid = cluster.version == "26" and not setting
        assert folder_of(n1, job) == layout.format(
            job.field("SLUID") if is_by_sluid else f"job_{job.id}"
        )


def test_a_dynamic_node_whose_slurmd_was_started_by_hand(cluster, n1, monkeypatch):
    cluster.set_up("MaxNodeCount=4").replace("NodeName=n1", "#")
    cluster.write(f"{ETC}/gres.conf", "Name=gpu File=/dev/nvidia[3,2,1,0]\n")
    monkeypatch.setattr(n1, "name", "lab")  # the host's
    cluster.launch("-Z", "--conf", "Gres=gpu:4", by_systemd=False)
    job = cluster.submit("$report; pause 1", "--gres=gpu:1", host="lab").paused()
    assert job.reports == [({3}, "0")] and n1.findings() == {}


def test_a_slurmd_that_keeps_its_pid_over_a_reconfiguration(cluster, n1):
    cluster.set_up().launch("-D")
    assert cluster.submit("$report", "--gres=gpu:1").finished().reports == [({0}, "0")]
    cluster.write(f"{ETC}/gres.conf", "Name=gpu File=/dev/nvidia[3,2,1,0]\n")
    cluster.reconfigure()
    assert cluster.submit("$report", "--gres=gpu:1").finished().reports == [({3}, "0")]
    # Asking slurmd for its list has left the daemon's own cgroup as it was.
    own = "/sys/fs/cgroup/system.slice/gpufence.service"
    assert n1.sh(f"cat {own}/cgroup.type {own}/cgroup.subtree_control").split() == ["domain"]


def test_gres_conf_counts_from_when_slurmd_loads_it(cluster, n1):
    cluster.set_up(cgroup="ConstrainDevices=yes").launch()
    assert cluster.submit("$report", "--gres=gpu:1").finished().reports == [({0}, "0")]
    cluster.write(f"{ETC}/gres.conf", "Name=gpu File=/dev/nvidia[3,2,1,0]\n")
    if cluster.version != "22":  # it shows no sign of a reconfiguration
        n1.stop_daemon()
        n1.start_daemon()
        assert cluster.submit("$report", "--gres=gpu:1").finished().reports == [({0}, "0")]
    cluster.reconfigure()
    assert cluster.submit("$report", "--gres=gpu:1").finished().reports == [({3}, "0")]


def test_a_configless_node(cluster, n1):
    task_prolog = cluster.script("task", "echo export SITE=ran")
    lines = f"SlurmctldParameters=enable_configless\nTaskProlog={task_prolog}"
    cluster.set_up(lines, gres="Name=gpu File=/dev/nvidia[3,2,1,0]")
    n1.sh("mv /etc/slurm /etc/slurm.away")
    n1.sh(f"mkdir -p /run/munge; ln -sf {SHARED}/munge/socket /run/munge/munge.socket.2")
    try:
        cluster.launch("--conf-server", "127.0.0.1")
        job = cluster.submit("$report; echo $SITE; pause 1", "--gres=gpu:1").paused()
        assert job.output.startswith("opened: 3 visible=0\nran\n") and n1.findings() == {}
        n1.output(GPUFENCE, "quarantine", "0", "--reason", "test")
        assert "quarantined" in n1.check_health()
        n1.output(GPUFENCE, "resume", "0")
    finally:
        n1.sh("mv /etc/slurm.away /etc/slurm")


def test_hooks_that_run_in_the_job(cluster, n1):
    if cluster.version != "26":
        pytest.skip("22.05 has no RunInJob, and it crashes slurmstepd in 24.11.5")
    after = cluster.script("after", f"{EPILOG} && cat /proc/self/cgroup >{TRACE}")
    cluster.set_up("PrologFlags=RunInJob").replace(EPILOG, after).launch()
    job = cluster.submit("$report; pause 1", "--gres=gpu:1").paused()
    [cgroup] = n1.leases()[job.id]["cgroups"]
    orphan = n1.hold("/dev/nvidia0", cgroup=n1.cgroup(f"{cgroup}/step_9/user/task_0"))
    assert job.resume().finished().reports == [({0}, "0")]
    cluster.await_idle()
    assert "step_extern" in cluster.read(TRACE) and not orphan.running and n1.leases() == {}
