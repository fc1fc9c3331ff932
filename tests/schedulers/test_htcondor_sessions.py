"""Second ways into a job: ssh, an interactive shell, a container."""

from support.node import ALL, PROBE, TESTS, opened, until
from support.pool import DISCOVERY, POOL, Pool

# So that HTCondor's own variable holds host indices, which are wrong inside the fence.
BY_INDEX = f"{DISCOVERY} -by-index"
SHOW = f"{PROBE}; echo visible=$CUDA_VISIBLE_DEVICES"
APPTAINER = f"""
    {BY_INDEX}
    SINGULARITY = /run/apptainer/usr/bin/apptainer
    SINGULARITY_BIND_EXPR = "/usr /run/hooks /run/pool"
    SINGULARITY_EXTRA_ARGUMENTS = --nv
    SINGULARITY_RUN_TEST_BEFORE_JOB = false
"""


def ssh(pool, *arguments):
    return pool.start(
        "condor_ssh_to_job", "-auto-retry", *arguments, user="alice", env=pool.environment
    )


def test_ssh_and_interactive_sessions_are_part_of_their_jobs_lease(version):
    with Pool(version, BY_INDEX) as pool:
        pool.sh("mount -t tmpfs none /tmp")
        like_sshd = "arguments = -i -e -f /run/.condor_ssh_to_job_1/sshd_config"
        first = pool.start_fenced().submit("probe; pause 1", "bob", 2, like_sshd).paused()
        assert first.opened == [first.minors] and first.value("visible") == "0,1"
        job = pool.submit("pause 1").paused()
        session = ssh(
            pool, job.id, f"{SHOW}; setsid sleep 600 >&- 2>&- & echo orphan=$!; sleep 600"
        )
        output = session.await_output("orphan=").stdout
        assert opened(output) == [job.minors] and "visible=0\n" in output
        assert len(pool.leases()[job.id]["cgroups"]) == (2 if version == "25" else 1)
        pool.output("kill", "-KILL", job.never_again().starter)
        until(lambda: not pool.is_alive(output.rpartition("=")[2].strip()), "the session's end")

        pool.write(f"{POOL}/interactive", "request_gpus = 1\ninitialdir = /tmp\nqueue\n")
        submit = f"cd /tmp; condor_submit -interactive {POOL}/interactive"
        typed = f"sleep 1; {SHOW}; echo assigned=$_CONDOR_AssignedGPUs\n"
        shell = pool.tool("sh", "-c", submit, user="alice", stdin=typed)
        assert opened(shell) == [{0} if "CUDA2" in shell else {1}] and "visible=0\n" in shell


def test_an_apptainer_job(version):
    with Pool(version, APPTAINER) as pool:
        pool.sh(f"""
            mkdir /run/apptainer; mount --bind -o ro '{TESTS.parent}/build/apptainer' /run/apptainer
            # A user may mount /proc only where one is in full view, and the node's has stand-ins.
            mkdir /run/proc; mount -t proc proc /run/proc
            mkdir /run/image; cd /run/image
            mkdir -p usr etc dev proc sys tmp var/tmp run/hooks run/pool
            touch etc/passwd etc/group is-the-container
            for name in bin sbin lib lib64; do ln -s usr/$name $name; done
        """)
        pool.start_fenced().submit("pause 1", "bob", gpus=2).paused()
        in_container = (
            "universe = container\ncontainer_image = /run/image\ntransfer_container = false"
        )
        job = pool.submit("ls /; probe; pause 1; probe", extra=in_container).paused()
        assert "is-the-container" in job.file("out")
        assert job.opened == [job.minors] and job.value("visible") == "0"
        pool.output("gpufence", "disarm")
        assert job.resume().finished().opened[1] == ALL
        until(lambda: job.id not in pool.leases(), "its lease to end")
