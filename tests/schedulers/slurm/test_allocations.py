"""A job gets every GPU that the controller gave it, whatever its Prolog is told."""

import pytest

from support.cluster import ETC, PROLOG, SHARED
from support.guest import eventually
from support.node import ALL, GPUFENCE

TRACE = f"{SHARED}/jobs/trace"
MIXED = {
    "gres": "Name=gpu Type=t4 File=/dev/nvidia0\nName=gpu Type=a40 File=/dev/nvidia[1-3]",
    "offer": "gpu:t4:1,gpu:a40:3",
}
REVERSED = "Name=gpu File=/dev/nvidia[3,2,1,0]\n"


def controller_queries(cluster):
    return cluster.sh("sdiag | grep REQUEST_JOB_INFO | grep -o 'count:[0-9]*' || :")


@pytest.mark.parametrize("constrain", ["yes", "no"])
def test_case_25_a_job_with_two_types_gets_both(cluster, n1, constrain):
    told = cluster.script("told", f"echo $SLURM_JOB_GPUS >{TRACE}")
    cluster.set_up(f"Prolog={told}", **MIXED, cgroup=f"ConstrainDevices={constrain}").launch()
    name = "x\n     Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:3)\n"
    script = "$report; srun $report; echo given=$SLURM_JOB_GPUS; pause 1"
    job = cluster.submit(script, "--gres=gpu:t4:1,gpu:a40:1", "--job-name", name).paused()
    assert cluster.read(TRACE) == "1\n" and "given=0,1" in job.output  # Slurm's own two words
    assert job.reports == [({0, 1}, "0,1")] * 2
    assert n1.leases()[job.id]["enforced"] and n1.findings() == {}
    job.resume().finished()
    for options in (["--exclusive"], ["--gres=gpu:4"], ["--gpus=4", "--array=3"]):
        [(minors, visible)] = cluster.submit("$report; pause 1", *options).paused().reports
        assert (minors, sorted(visible.split(","))) == (ALL, list("0123"))
        cluster.cancel_all()
    assert n1.status()["troubles"] == []


def test_a_job_on_a_node_with_one_type_costs_the_controller_no_query(cluster, n1):
    cluster.set_up(gres="Name=gpu Type=a40 File=/dev/nvidia[0-3]", offer="gpu:a40:4").launch()
    cluster.submit("sleep 5", "--gres=gpu:1").finished()
    before = controller_queries(cluster)
    jobs = [cluster.submit("$report; sleep 5; echo paused 1", *o) for o in ([], ["--gres=gpu:2"])]
    assert [job.paused().reports[0][0] for job in jobs] == [set(), {0, 1}]
    assert controller_queries(cluster) == before != ""


def test_a_lease_that_is_too_small_grows(cluster, n1):
    short = cluster.script("short", f"SLURM_JOB_GPUS=1 exec {PROLOG}")
    cluster.set_up().replace(PROLOG, short).launch()
    job = cluster.submit("probe; pause 1; srun $report", "--gres=gpu:3").paused()
    eventually(lambda: len(n1.leases()[job.id]["gpus"]) == 3, "the other two")
    assert job.resume().finished().reports == [({0, 1, 2}, "1,2,0")]
    [warning] = n1.status()["troubles"]
    assert f"job {job.id} (alice, n1) had too small a lease" in warning
    assert 'missed_jobs_total{cause="small_lease"} 1.0' in n1.output(GPUFENCE, "metrics")
    n1.stop_daemon()


def test_case_26_a_gpu_under_another_gres_name_or_by_its_render_node(cluster, n1):
    gres = "Name=gpu File=/dev/dri/renderD[128-129]\nName=big File=/dev/nvidia[0-1]"
    cluster.set_up(gres=gres, offer="gpu:2,big:2").launch()
    script = "probe; echo given=$SLURM_JOB_GPUS.; pause 1"
    big = cluster.submit(script, "--gres=big:1").paused()
    both = cluster.submit(script, "--gres=big:1,gpu:1", user="bob").paused()
    assert big.output.startswith("opened: 0\ngiven=.") and both.output.startswith("opened: 1 2\n")
    assert cluster.submit("$report").finished().reports == [(set(), "unset")]
    assert n1.findings() == {} and n1.status()["troubles"] == []


@pytest.mark.parametrize("options", [(), ("-D",)], ids=["detached", "foreground"])
def test_case_32_a_gres_conf_that_slurmd_has_not_loaded_is_not_believed(cluster, n1, options):
    cluster.set_up(cgroup="ConstrainDevices=yes").launch(*options)
    n1.stop_daemon()  # or it would have read the list at once
    cluster.reconfigure()
    n1.output("sleep", "0.1")
    cluster.write(f"{ETC}/gres.conf", REVERSED)
    n1.output(GPUFENCE, "disarm")
    assert cluster.submit("$report", "--gres=gpu:1").finished().reports == [({0}, "0")]
    n1.start_daemon()
    eventually(lambda: "scontrol reconfigure" in str(n1.status()["troubles"]), "a warning")
    job = cluster.submit("$report", "--gres=gpu:1")
    assert "gres.conf has changed since slurmd loaded it" in n1.await_drain()
    assert job.await_state("PENDING").reports == []
    assert n1.check("doctor")["found"]["unknown-gpu"]["fix"] == "scontrol reconfigure"
    cluster.reconfigure()
    n1.await_resumed()
    assert job.finished().reports == [({3}, "0")]


def test_a_file_that_was_only_touched_refuses_no_job(cluster, n1):
    cluster.set_up().launch().submit("true", "--gres=gpu:1").finished()
    n1.stop_daemon()
    cluster.reconfigure()
    cluster.sh(f"sleep 0.1; chmod 644 {ETC}/cgroup.conf; touch {ETC}/gres.conf")
    n1.start_daemon()
    assert cluster.submit("$report", "--gres=gpu:1").finished().reports == [({0}, "0")]


def test_case_32_nor_is_another_order_of_types_in_slurm_conf(cluster, n1):
    def first_start_after(old, new):
        n1.stop_daemon()
        n1.sh("rm /run/gpufence/slurm-setups.json")
        cluster.replace(old, new)
        n1.start_daemon()

    cluster.set_up(**MIXED, cgroup="ConstrainDevices=yes").launch()
    first_start_after("KillWait=2", "KillWait=3")  # it moves no GPU, and so refuses no job
    assert cluster.submit("$report", "--gres=gpu:t4:1").finished().reports == [({0}, "0")]
    first_start_after(MIXED["offer"], "gpu:a40:3,gpu:t4:1")
    job = cluster.submit("$report", "--gres=gpu:t4:1")
    assert "slurm.conf has changed since slurmd loaded it" in n1.await_drain()
    assert job.await_state("PENDING").reports == []
    n1.stop_daemon()


def test_case_33_verify_books_a_shard_on_the_right_gpu(cluster, n1):
    gres = f"{MIXED['gres']}\nName=shard Count=8"
    cluster.set_up(gres=gres, offer=f"{MIXED['offer']},shard:8").launch()
    job = cluster.submit("$report; pause 1", "--gres=shard:a40:1").paused()
    assert "shard:a40:1(1/2,0/2,0/2)" in cluster.output("scontrol", "-d", "show", "node", "n1")
    assert job.reports == [({1}, "0")] and n1.findings() == {}
    rows = [line.split() for line in n1.output(GPUFENCE, "verify", "--details").splitlines()]
    books = {row[1]: row[-1] for row in rows if row[-1:] in (["free"], ["booked"])}
    assert [books[f"/dev/nvidia{minor}"] for minor in range(4)] == ["free", "booked"] + ["free"] * 2


def test_case_42_a_tasks_number_counts_in_pci_order(cluster, n1):
    cluster.set_up(**MIXED).launch()
    task = "echo task=$SLURM_PROCID,$CUDA_VISIBLE_DEVICES,${CUDA_DEVICE_ORDER-fastest}"
    script = f"srun --ntasks 3 --gpu-bind map_gpu:0,1,2 sh -c '{task}' | sort"

    def tasks():
        return cluster.submit(script, "--gres=gpu:3", "--ntasks=3").finished().output.split()

    # nvidia2 comes first on the bus, then nvidia0 and nvidia1.
    assert tasks() == [f"task={n},{at},PCI_BUS_ID" for n, at in enumerate((1, 2, 0))]
    one = cluster.submit("echo ${CUDA_DEVICE_ORDER-fastest}", "--gres=gpu:1").finished()
    assert one.output == "fastest\n"
    n1.output(GPUFENCE, "disarm")
    assert tasks() == [f"task={n},{n},fastest" for n in range(3)]
    n1.stop_daemon()
