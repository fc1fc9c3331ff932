"""The deb and the rpm, on a simulated node with a throwaway /usr and no network."""

import subprocess

import pytest

from support.node import ALL, Node, until
from support.packages import CHECKOUT, HOOKS, PACKAGED, built
from support.pool import POOL, Pool

from .test_wheel import PYTHONS

pytestmark = pytest.mark.slow

DPKG = ("dpkg", "--no-triggers", "--log=/dev/null")
RPM = ("rpm", "--dbpath=/run/rpm", "--nodeps")  # its database knows none of Debian's packages
COMMANDS = {
    "deb": ((*DPKG, "--install"), (*DPKG, "--purge", "gpufence")),
    "rpm": ((*RPM, "--upgrade", "--replacepkgs"), (*RPM, "--erase", "gpufence")),
}


def install(node, kind):
    node.overlay("/usr", "/var/lib/dpkg")
    node.output(*COMMANDS[kind][0], built(f"*.{kind}"))


def test_lintian_finds_no_error():
    command = ["lintian", "--allow-root", "--fail-on=error", built("*.deb")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_rpmlint_finds_no_error():
    command = ["rpmlint", "--rpmlintrc", CHECKOUT / "packaging/rpm/rpmlintrc", built("*.rpm")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "1 packages" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("kind", COMMANDS)
def test_it_changes_nothing_until_started_and_leaves_nothing(kind):
    with Node() as node:
        install(node, kind)
        assert node.opens() == ALL and not node.exists("/run/gpufence")
        assert "ROLLOUT" in node.read("/usr/share/doc/gpufence/rollout.md").upper()
        assert r"\-\-preempt" in node.output("zcat", "/usr/share/man/man1/gpufence-run.1.gz")
        assert node.run(f"{HOOKS}/gpufence-slurm-prolog").returncode == 2
        assert "already" in node.run(PACKAGED, "service", "install").stderr

        node.start(PACKAGED, "daemon").await_output("in audit mode")
        node.reload("")
        node.grant("a", "0")
        assert node.log("--job", "a")
        assert node.opens() == set() and node.output(PACKAGED, "verify", user=None)
        assert node.output(PACKAGED, "status", user="alice")

        node.output(*COMMANDS[kind][1])
        assert node.opens() == ALL
        assert node.sh("find /usr/lib /usr/libexec /usr/share -maxdepth 2 -name gpufence") == ""


def test_a_removal_after_half_an_upgrade_leaves_no_guard_and_no_missing_hook():
    with Node() as node:
        install(node, "deb")
        node.configure("")
        node.start_daemon()
        node.stop_daemon()
        assert node.opens() == set()
        node.output(*DPKG, "--unpack", built("*.deb"))
        node.output(*DPKG, "--remove", "gpufence")
        until(lambda: node.opens() == ALL, "the guard to go")
        wrapper = f"{HOOKS}/gpufence-htcondor-wrapper"
        assert node.output(wrapper, "echo", "ran") == "ran\n"

        assert "stand-ins" in node.run(*COMMANDS["deb"][0], built("*.deb")).stderr
        assert "has been removed" in node.read(wrapper)
        node.write("/run/gpufence/ledger.json", '{"format": 2}')
        node.output(*COMMANDS["deb"][1])


def test_it_does_not_install_under_the_units_of_a_pip_installation():
    with Node() as node:
        node.overlay("/usr", "/var/lib/dpkg")
        assert node.gpufence("service", "install").returncode == 0
        for kind, (command, _) in COMMANDS.items():
            assert "service remove" in node.run(*command, built(f"*.{kind}")).stderr
            assert not node.exists(PACKAGED)


@pytest.mark.parametrize("version", PYTHONS)
def test_it_carries_all_that_each_python_needs(version):
    with Node() as node:
        install(node, "deb")
        python = CHECKOUT / f"build/python-{version}/bin/python"
        for command in ("doctor", "metrics", "demo"):
            node.output(python, "-IS", PACKAGED, command)


def test_htcondor_goes_on_after_a_removal_with_its_lines_still_in():
    with Pool("25", "USER_JOB_WRAPPER = /run/site-wrapper") as pool:
        pool.write("/run/site-wrapper", '#!/bin/sh\necho site=ran\nexec "$@"\n', 0o755)
        install(pool, "deb")
        pool.configure("")
        pool.write(f"{POOL}/config.d/99-gpufence", pool.tool(PACKAGED, "integrate", "htcondor"))
        daemon = pool.start(PACKAGED, "daemon")
        daemon.await_output("armed on")
        pool.start_condor()
        job = pool.submit("probe; pause 1; probe").paused()

        assert "stand-ins" in pool.run(*COMMANDS["deb"][1]).stderr
        daemon.signal(15)
        assert job.resume().finished().opened == [job.minors, ALL]
        pool.sh(f"kill {pool.cron_job}; rm -r /run/gpufence")  # as after a reboot
        pool.await_ad("GpufenceMode", "removed")
        later = pool.submit().finished()
        assert later.opened == [ALL] and later.value("site") == "ran"
