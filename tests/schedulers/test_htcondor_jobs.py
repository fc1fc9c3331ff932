"""A job opens exactly its slot's GPUs, whatever it tries."""

import json

from support.node import ALL, PROBE, UUIDS, WRAPPER, opened

EVERY_ID = ",".join(uuid[:12] for uuid in UUIDS)
# Loaded into every dynamic program of the job, before that program's first line.
PRELOAD = """
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

__attribute__((constructor)) static void grab(void)
{
    char name[256] = "", device[] = "/dev/nvidia?";

    if (readlink("/proc/self/exe", name, sizeof(name) - 1) > 0)
        dprintf(2, "preloaded into %s\\nopened:", name);
    for (device[11] = '0'; device[11] < '4'; device[11]++)
        if (open(device, O_RDWR | O_NOCTTY | O_CLOEXEC) >= 0)
            dprintf(2, " %c", device[11]);
    dprintf(2, "\\n");
}
"""


def test_two_users_side_by_side(pool):
    alice = pool.submit("probe; pause 1; probe", "alice", gpus=1).paused()
    bob = pool.submit("probe; pause 1", "bob", gpus=2).paused()
    assert len(alice.minors) == 1 and len(bob.minors) == 2 and not alice.minors & bob.minors
    assert (alice.value("visible"), bob.value("visible")) == ("0", "0,1")
    assert bob.opened == [bob.minors]

    leases = pool.leases()
    assert (leases[alice.id]["user"], leases[bob.id]["user"]) == ("alice", "bob")
    [cgroup] = leases[bob.id]["cgroups"]
    assert cgroup.endswith("@localhost.slice" if pool.version == "25" else "@localhost")
    report = json.loads(pool.output("gpufence", "verify", "--pid", bob.value("pid"), "--json"))
    assert report["can_open"] == [f"/dev/nvidia{minor}" for minor in sorted(bob.minors)]

    bob.resume().finished()
    assert alice.resume().finished().opened == [alice.minors] * 2


def test_variable_cleared_sub_cgroup_user_namespace_and_second_name(pool):
    script = f"""
        env -i {PROBE}
        CUDA_VISIBLE_DEVICES=0,1,2,3 _CONDOR_AssignedGPUs={EVERY_ID} {WRAPPER} {PROBE}
        unshare --map-root-user --mount --cgroup {PROBE}

        probe /dev/pts/[0-3]
        for n in 0 1 2 3; do ln -s /dev/nvidia$n link$n; touch bound$n; done
        probe link?
        unshare --map-root-user --mount sh -ec \\
            'for n in 0 1 2 3; do mount --bind /dev/nvidia$n bound$n; done; {PROBE} bound?'

        top=/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup | sed 's|/[^/]*[.]scope$||')
        mkdir -p "$top/own/deeper" && echo $$ >"$top/own/deeper/cgroup.procs" && probe
    """
    unguarded, job = pool.without_then_with_guard(lambda: pool.submit(script).finished())
    assert unguarded.opened == [ALL] * 7
    assert job.opened == [job.minors] * 7


def test_a_forged_assignment_gains_nothing(pool):
    forgery = f"""
        +AssignedGPUs = "{EVERY_ID}"
        +Name = "slot1@localhost"
        environment = "_CONDOR_AssignedGPUs={EVERY_ID} _CONDOR_SLOT=slot1"
    """
    script = f"""
        probe
        rm -f "$_CONDOR_MACHINE_AD"
        printf 'GPUs = 4\\nAssignedGPUs = "{EVERY_ID}"\\n' >"$_CONDOR_MACHINE_AD"
        {WRAPPER} {PROBE}
    """

    def attempt():
        jobs = [pool.submit(script, gpus=gpus, extra=forgery) for gpus in (1, 0)]
        return [job.finished() for job in jobs]

    unguarded, (one_gpu, no_gpu) = pool.without_then_with_guard(attempt)
    assert [job.opened for job in unguarded] == [[ALL, ALL]] * 2
    assert one_gpu.opened == [one_gpu.minors] * 2 and len(one_gpu.minors) == 1
    assert no_gpu.opened == [set(), set()]


def test_a_hostile_ld_preload_and_pythonhome_gain_nothing(pool):
    pool.write("/run/preload.c", PRELOAD)
    pool.sh("cc -shared -fPIC -o /run/preload.so /run/preload.c")
    hostile = 'environment = "LD_PRELOAD=/run/preload.so PYTHONHOME=/nowhere PYTHONPATH=/nowhere"'
    script = "unset LD_PRELOAD; probe; echo home=$PYTHONHOME"
    unguarded, job = pool.without_then_with_guard(
        lambda: pool.submit(script, extra=hostile).finished()
    )
    assert opened(unguarded.file("err")) == [ALL]
    assert opened(job.file("err")) == job.opened == [job.minors]
    assert "wrapper" not in job.file("err") and job.value("home") == "/nowhere"


def test_arguments_and_exit_status_are_the_jobs_own(pool):
    job = pool.submit('echo "second=$2"; exit 3', extra="arguments = \"one 'two words'\"")
    assert job.finished(3).value("second") == "two words"


def test_back_to_back_jobs_each_get_the_whole_node(pool):
    jobs = [pool.submit(user=user, gpus=4) for user in ("alice", "bob", "alice")]
    for job in jobs:
        assert job.finished().opened == [ALL]
        assert "gpufence" not in job.file("log")


def test_a_job_that_asks_for_no_gpu_gets_those_of_a_reused_claim(pool):
    first = pool.submit("pause 1").paused()
    with pool.stalled(pool.pid_of("negotiator")):
        second = pool.submit(gpus=0, extra="requirements = true")
        first.resume().finished()
        assert second.finished().opened == [second.minors] == [first.minors]
