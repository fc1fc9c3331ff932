"""gpufence changes nothing else about Slurm: its authentication, its files, the site's scripts."""

import contextlib

import pytest

from support.cluster import ETC, SHARED
from support.node import GPUFENCE

AUTH_SLURM = "AuthType=auth/slurm\nCredType=cred/slurm\nAuthInfo=cred_expire=10"
CONFIGLESS = "SlurmctldParameters=enable_configless"


@contextlib.contextmanager
def only_on_the_controller(host, *kept):
    """The node has none of Slurm's files but these."""
    host.sh("mv /etc/slurm /etc/slurm.away; mkdir /etc/slurm")
    host.sh(f"mkdir -p /run/munge; ln -sf {SHARED}/munge/socket /run/munge/munge.socket.2")
    for name in kept:
        host.output("cp", "-p", f"{ETC}/{name}", "/etc/slurm")
    try:
        yield ("--conf-server", "127.0.0.1")
    finally:
        host.sh("rm -r /etc/slurm; mv /etc/slurm.away /etc/slurm")


def needs(cluster, version, why):
    if int(cluster.version) < version:
        pytest.skip(why)


@pytest.mark.parametrize("is_configless", [False, True], ids=["files", "configless"])
def test_case_27_asking_slurmd_leaves_auth_slurm_and_its_files_alone(cluster, n1, is_configless):
    needs(cluster, 24, "auth/slurm came with 23.11")
    cluster.sh(f"umask 077; head -c 128 /dev/urandom >{ETC}/slurm.key")
    cluster.set_up(f"{AUTH_SLURM}\n{CONFIGLESS}")
    with contextlib.ExitStack() as stack:
        options = (
            stack.enter_context(only_on_the_controller(n1, "slurm.key")) if is_configless else ()
        )
        cluster.launch(*options)
        script = "$report; sinfo -h -o %N"
        job = cluster.submit(script, "--gres=gpu:1").finished()
        assert job.output == "opened: 0 visible=0\nn1\n"
        cluster.await_idle()

        files = f"/run/slurm/sack.socket {SHARED}/log/n1 $(find {SHARED}/spool -name '*.xml')"
        before = n1.sh(f"stat -c '%n %i %s %y' {files}")
        n1.stop_daemon()
        n1.sh("rm /run/gpufence/slurm-setups.json")
        n1.start_daemon()
        assert n1.check_health() is None and n1.findings() == {}
        assert n1.exists("/run/gpufence/slurm-setups.json")
        assert n1.sh(f"stat -c '%n %i %s %y' {files}") == before

        if cluster.version == "24" and not is_configless:  # what a plain slurmd -G does
            n1.run("/usr/sbin/slurmd", "-G", "-N", "n1", cgroup=n1.cgroup("/plain"))
            assert n1.run("sinfo").returncode != 0


@pytest.mark.parametrize("is_configless", [False, True], ids=["files", "configless"])
def test_case_28_scripts_with_relative_names_are_found(cluster, n1, is_configless):
    needs(cluster, 26, "before 25.05 Slurm itself does not find a relative TaskProlog")
    trace = f"{SHARED}/jobs/trace"
    cluster.script("etc/prolog.sh", f"echo prolog >>{trace}")
    cluster.script("etc/tp.sh", "echo export SITE=first")
    cluster.set_up(f"{CONFIGLESS}\nProlog=prolog.sh\nTaskProlog=tp.sh", integrate=False)

    def site_says():
        return cluster.submit("echo $SITE; srun sh -c 'echo $SITE'").finished().output.split()

    with contextlib.ExitStack() as stack:
        cluster.launch(*stack.enter_context(only_on_the_controller(n1)) if is_configless else ())
        assert site_says() == ["first"] * 2
        for word in ("second", "third"):
            cluster.script("etc/tp.sh", f"echo export SITE={word}")
            assert cluster.gpufence("integrate", "slurm", "--check").returncode == 1
            assert cluster.output(GPUFENCE, "integrate", "slurm", "--write").startswith("changed")
            cluster.reconfigure()
            assert site_says() == [word] * 2
        assert cluster.submit("$report", "--gres=gpu:1").finished().reports == [({0}, "0")]
        assert cluster.read(trace) == "prolog\n" * 4
        n1.check("doctor", code=0)


def test_doctor_says_that_run_in_job_confines_the_sites_prolog(cluster, n1):
    needs(cluster, 26, "RunInJob crashes slurmstepd in 24.11.5")
    trace = f"{SHARED}/jobs/trace"
    site = cluster.script("site", f"PATH=/usr/bin /run/hooks/probe >{trace}")
    for flags, seen in (("Contain", "0 1 2 3"), ("RunInJob", "0")):
        cluster.set_up(f"Prolog={site}\nPrologFlags={flags}", integrate=False)
        cluster.output(GPUFENCE, "integrate", "slurm", "--write")
        cluster.launch().submit("true", "--gres=gpu:1").finished()
        assert cluster.read(trace) == f"opened: {seen}\n"
        note = n1.check("doctor", code=0)["found"].get("confined-prolog")
        assert site in note["message"] if flags == "RunInJob" else not note
