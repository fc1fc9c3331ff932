"""A user directory that is slow, hung or failing. It is a real module of the C library's."""

import re

import pytest

from support.node import ALL, GPUFENCE, PROBE, TESTS, one_line, opened, until

CAROL = 70001
AS_CAROL = ("setpriv", "--reuid", CAROL, "--regid", CAROL, "--clear-groups")
FREE = ["free"] * 4
EXECUTED = "env"  # only a new program finds the module


@pytest.fixture
def site(bare):
    library = "/dev/.sim/libnss_standin.so.2"
    bare.output("cc", "-shared", "-fPIC", "-o", library, TESTS / "support/directory.c")
    bare.write("/etc/nsswitch.conf", "passwd: files standin\ngroup: files\n")
    bare.configure('exempt_users = ["nvpd", "dcgm", "root", "condor", "carol"]')
    assert bare.output("id", "-u", "carol") == f"{CAROL}\n"
    return bare


def directory_is(node, state):
    node.write("/run/directory.new", state)
    node.output("mv", "/run/directory.new", "/run/directory")


def carol_opens(node):
    return opened(node.output("env", "-i", "PATH=/usr/bin", *AS_CAROL, PROBE))[0]


def carol_holds(node, device):
    holder = node.start(
        "env",
        "-i",
        "PATH=/usr/bin",
        *AS_CAROL,
        "sh",
        "-c",
        f"exec 9<>{device}; echo holds; sleep 600",
    )
    holder.await_output("holds")
    return holder


def quarantines(node):
    return [each for each in node.log() if each["event"] == "quarantine"]


@pytest.mark.parametrize("state", ["slow", "hung"])
def test_case_43_root_and_local_users_are_exempt_at_once(site, state):
    for minor, user in enumerate([None, None, None, "condor"]):
        site.hold(f"/dev/nvidia{minor}", user)
    directory_is(site, state)
    site.start_daemon(EXECUTED)
    assert (site.opens(user=None), site.opens(user="condor"), site.opens()) == (ALL, ALL, set())
    assert site.states() == FREE and site.opens(cgroup=site.grant("a", "0")) == {2}
    assert quarantines(site) == []


def test_case_43_even_if_the_hung_directory_is_asked_before_the_local_files(site):
    unit = (TESTS.parent / "packaging/systemd/gpufence.service").read_text()
    site.hold("/dev/nvidia2", "condor")
    site.write("/etc/nsswitch.conf", "passwd: standin files\ngroup: files\n")
    directory_is(site, "hung")
    site.start_daemon(EXECUTED, *re.findall(r"^Environment=(.*)", unit, re.M))
    assert site.opens(user=None) == ALL and site.states() == FREE
    site.grant("a", "0")


def test_case_43_a_holder_who_may_be_exempt_delays_only_the_grant_of_that_gpu(site):
    carol_holds(site, "/dev/nvidia2")
    site.hold("/dev/nvidia0", "bob")
    directory_is(site, "hung")
    site.start_daemon(EXECUTED)
    assert site.states() == ["free", "free", "quarantined", "free"]
    assert any(f"whether uid {CAROL} is exempt" in each for each in site.status()["warnings"])
    waiter = site.start(GPUFENCE, "run", "--gpus", "0,3", "--name", "w", "true")
    until(lambda: site.sh("find /sys/fs/cgroup -name 'gpufence-w-*'"), "its request")
    assert site.opens(cgroup=site.grant("a", "3")) == {1} and waiter.running
    site.release("a")
    directory_is(site, "well")
    assert waiter.wait().returncode == 0 and carol_opens(site) == ALL
    assert [each["gpus"][0]["index"] for each in quarantines(site)] == [2]


@pytest.mark.parametrize("state", ["failing", "empty", "nameless", "hung"])
def test_case_44_the_last_answer_stands_over_a_reload_and_a_reboot(site, state):
    carol_holds(site, "/dev/nvidia2")
    site.start_daemon(EXECUTED)
    until(lambda: site.exists("/var/lib/gpufence/exempt-users.json"), "the answers to be saved")
    directory_is(site, state)
    site.stop_daemon()
    site.sh("rm -r /run/gpufence /sys/fs/bpf/gpufence")
    site.start_daemon(EXECUTED)
    site.reload('exempt_users = ["root", "carol"]')
    site.output(GPUFENCE, "run", "--gpus", "0", "true")
    assert carol_opens(site) == ALL and site.states() == FREE and quarantines(site) == []
    assert ("no longer lists carol" in str(site.status()["warnings"])) == (
        state in ("empty", "nameless")
    )

    site.reload('exempt_users = ["root"]')
    assert carol_opens(site) == set() and site.states()[0] == "quarantined"


def test_with_no_answers_on_file_the_guards_uids_stand_until_a_name_is_removed(site):
    site.start_daemon(EXECUTED)
    until(lambda: site.exists("/var/lib/gpufence/exempt-users.json"), "the answers to be saved")
    site.stop_daemon()
    site.sh("rm /var/lib/gpufence/exempt-users.json")
    directory_is(site, "failing")
    site.start_daemon(EXECUTED)
    assert carol_opens(site) == ALL
    site.reload('exempt_users = ["root", "nvpd"]')
    assert carol_opens(site) == set()


def test_a_reload_does_not_rely_on_a_name_that_gets_no_answer(site):
    site.configure("")
    site.start_daemon(EXECUTED)
    directory_is(site, "failing")
    site.configure('exempt_users = ["root", "carol"]')
    refusal = one_line(site.gpufence("reload"))
    assert "no answer about carol; nothing has changed" in refusal
    assert site.opens(user="condor") == ALL
    site.reload('mode = "audit"\nexempt_users = ["root", "carol"]')


def test_a_grant_does_not_wait_for_its_users_name_which_follows(site):
    site.start_daemon(EXECUTED)
    directory_is(site, "hung")
    site.sh(f"chown +{CAROL} /sys/fs/cgroup{site.cgroup('/jobs/a')}")
    assert site.opens(cgroup=site.grant("a", "0")) == {2}
    assert site.leases()["a"]["user"] == str(CAROL)
    directory_is(site, "well")
    until(lambda: site.leases()["a"]["user"] == "carol", "the name")
    assert "leased GPU 0" in site.output(EXECUTED, GPUFENCE, "log", "--user", "carol")
