"""A Slurm job opens exactly its GPUs, and numbers them right."""

import json

import pytest

from support.cluster import REPORT, reports
from support.node import ALL, GPUFENCE, MINORS, PROBE, UUIDS

# Positions 0 to 2. By PCI order, the minors are 2, 3, 0, 1.
SHUFFLED = {"gres": "Name=gpu File=/dev/nvidia[1,3,0]", "offer": "gpu:3"}
EACH_WAY = pytest.mark.parametrize("constrain", ["yes", "no"])


@EACH_WAY
def test_two_users_open_exactly_their_gpus(cluster, n1, constrain):
    cluster.set_up(**SHUFFLED, cgroup=f"ConstrainDevices={constrain}").launch()
    script = f"""
        $report
        srun --ntasks 2 $report
        srun --ntasks 1 --gres gpu:1 $report
        echo pid=$$; pause 1
        env -i {PROBE}
    """
    alice = cluster.submit(script, "--gres=gpu:2", "--ntasks=2").paused()
    bob = cluster.submit("$report; pause 1", "--gres=gpu:1", user="bob").paused()
    none = cluster.submit("$report").finished()

    batch, task_0, task_1, narrow = alice.reports
    assert batch[0] == {1, 3} and sorted(batch[1].split(",")) == ["0", "1"]
    assert task_0 == task_1 == batch  # case 16: the tasks of a job reach each other's GPUs
    # Position 0 is nvidia1, which CUDA counts second inside the fence.
    assert narrow == (({1}, "0") if constrain == "yes" else ({1, 3}, "1"))
    assert bob.reports == [({0}, "0")] and none.reports == [(set(), "unset")]
    assert n1.opens() == set()

    leases = n1.leases()
    assert {name: (each["user"], each["gpus"]) for name, each in leases.items()} == {
        alice.id: ("alice", [UUIDS[1], UUIDS[3]]),
        bob.id: ("bob", [UUIDS[2]]),
    }
    assert n1.findings() == {}
    alice.resume().finished()
    bob.resume().finished()
    assert alice.output.endswith("opened: 1 3\n")
    cluster.await_idle()
    assert n1.leases() == {}
    n1.await_no_job_cgroup()


def test_what_slurm_alone_leaves_open(cluster, n1):
    """A GPU that gres.conf omits, and one that slurmstepd opens as a job's input or output."""

    def attempts():
        stray = cluster.submit("probe", "--gres=gpu:1").finished().output
        as_files = []
        for gres in ("gpu:1", "none"):
            for option in ("--input", "--output"):
                job = cluster.submit("true", f"--gres={gres}", option, "/dev/nvidia2")
                as_files.append(job.await_state("COMPLETED", "FAILED").field("State"))
        return stray, set(as_files)

    cluster.set_up(**SHUFFLED, cgroup="ConstrainDevices=yes").launch()
    assert attempts() == ("opened: 1\n", {"FAILED"})
    cluster.await_idle()
    n1.output(GPUFENCE, "disarm")
    assert attempts() == ("opened: 1 2\n", {"COMPLETED"})
    n1.stop_daemon()


@EACH_WAY
def test_uuids_on_request(cluster, n1, constrain):
    n1.stop_daemon()
    n1.configure('visible_devices = "uuid"')
    n1.start_daemon()
    cluster.set_up(**SHUFFLED, cgroup=f"ConstrainDevices={constrain}").launch()
    script = "$report; srun --ntasks 2 --gpus-per-task 1 $report; srun --gres none -n1 $report"
    batch, *tasks, none = cluster.submit(script, "--gpus=2", "--ntasks=2").finished().reports
    assert sorted(batch[1].split(",")) == [UUIDS[1], UUIDS[3]] and none[1] == "unset"
    assert all(MINORS[UUIDS.index(visible)] in minors for minors, visible in tasks)
    assert sorted(visible for _, visible in tasks) == [UUIDS[1], UUIDS[3]]
    n1.stop_daemon()


def test_a_narrowed_step_is_no_finding(cluster, n1):
    cluster.set_up(cgroup="ConstrainDevices=yes").launch()
    job = cluster.submit("srun --gres gpu:1 sh -c 'echo $$ paused 1; sleep 600'", "--gres=gpu:2")
    pid = job.paused().output.split()[0]
    report = json.loads(n1.output(GPUFENCE, "verify", "--pid", pid, "--json"))
    assert (report["can_open"], report["lease"]) == (["/dev/nvidia0"], job.id)


def test_salloc_arrays_and_exclusive_jobs(cluster, n1):
    cluster.set_up().launch()
    steps = f"srun {REPORT}; sleep 2; srun {REPORT}"
    allocation = cluster.output("salloc", "--gres=gpu:2", "sh", "-c", steps, user="alice")
    assert reports(allocation) == [({0, 1}, "0,1")] * 2
    cluster.await_idle()

    array = cluster.submit("$report; pause 1", "--array=0-2", "--gres=gpu:1").paused(times=3)
    assert sorted(array.reports, key=lambda each: min(each[0])) == [({m}, "0") for m in (0, 1, 2)]
    assert len(n1.leases()) == 3 and n1.findings() == {}
    cluster.cancel_all()

    whole = cluster.submit("$report", "--exclusive", "--gres=gpu:1").finished()
    assert [minors for minors, _ in whole.reports] == [ALL]


def test_a_login_in_the_extern_step_has_the_jobs_gpus_and_ends_with_it(cluster, n1):
    cluster.set_up().launch()
    job = cluster.submit("pause 1", "--gres=gpu:1").paused()
    [cgroup] = n1.leases()[job.id]["cgroups"]
    # Where pam_slurm_adopt has slurmstepd put an ssh session.
    extern = n1.cgroup(f"{cgroup}/step_extern/user/task_special")
    assert n1.opens(cgroup=extern) == {0}
    login = n1.hold("/dev/nvidia0", cgroup=extern)
    job.resume().finished()
    cluster.await_idle()
    assert not login.running and n1.states() == ["free"] * 4


@pytest.mark.parametrize(("kind", "each"), [("shard", 2), ("mps", 100)])
def test_jobs_share_a_gpu_on_purpose(cluster, n1, kind, each):
    gres = f"Name=gpu File=/dev/nvidia[3,1]\nName={kind} Count={2 * each}"
    cluster.set_up(gres=gres, offer=f"gpu:2,{kind}:{2 * each}").launch()
    whole = cluster.submit("$report; pause 1", "--gres=gpu:1").paused()
    first, second = (
        cluster.submit(
            "$report; pause 1; $report", f"--gres={kind}:{each // 2}", user=user
        ).paused()
        for user in ("alice", "bob")
    )
    assert first.reports == second.reports == [({1}, "0")] and whole.reports == [({3}, "0")]
    assert {name: lease["shared"] for name, lease in n1.leases().items()} == {
        first.id: True,
        second.id: True,
        whole.id: False,
    }
    assert n1.findings() == {}
    first.resume().finished()
    assert second.resume().finished().reports == [({1}, "0")] * 2
    assert n1.drain_reason is None
