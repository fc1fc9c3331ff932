"""sim and demo. They run inside a node of the tests' own, where anything left behind shows."""

import json
import signal

import pytest

from support import programs
from support.node import ALL, GPUFENCE, one_line, until
from support.terminal import converse


def footprint(node):
    trees = "/sys/fs/cgroup /sys/fs/bpf /run /dev /etc/gpufence /var/lib/gpufence"
    script = f"find {trees}; cat /proc/mounts /etc/passwd"
    running = node.sh(
        "cat /proc/[0-9]*/stat | grep -v ') Z ' | cut -d' ' -f2 | grep -c -i -e py -e gpu -e sleep"
    )
    return node.sh(script), running, node.call(programs.in_effect)


def test_the_demo_shows_real_opens_and_leaves_nothing_behind(bare):
    bare.configure("this is no TOML, and the demo must not read it")
    before = footprint(bare)
    output = bare.output(GPUFENCE, "demo")
    grids = [
        line.split()[-4:] for line in output.splitlines() if line.startswith(("job ", "login"))
    ]
    unfenced = [
        ["opens", "opens", "TAKES", "TAKES"],
        ["TAKES", "TAKES", "opens", "TAKES"],
        ["TAKES", "TAKES", "TAKES", "opens"],
        ["TAKES", "TAKES", "TAKES", "TAKES"],
    ]
    fenced = [[cell.replace("TAKES", "denied") for cell in row] for row in unfenced]
    assert grids == unfenced + fenced + [fenced[0], *fenced[2:]]
    assert "to job d: job a (root) still owns it\nJob a keeps" in output
    assert "Job b got SIGTERM" in output and "found job b dead, and could open GPU 2." in output
    assert footprint(bare) == before


def test_the_demo_fails_when_a_cell_is_wrong(bare):
    bare.call(programs.attach_denial, "/", 2, programs.ALLOW_MULTI)
    result = bare.gpufence("demo")
    assert result.returncode == 1 and "not what gpufence promises" in result.stdout


def test_the_demo_says_what_it_needs(bare):
    assert "sudo" in one_line(bare.gpufence("demo", user="alice"))
    unprivileged = ("setpriv", "--bounding-set=-sys_admin", GPUFENCE, "demo")
    before = footprint(bare)
    assert "right to mount" in one_line(bare.run(*unprivileged))
    assert footprint(bare) == before
    bare.sh("mount -t tmpfs none /sys/fs/cgroup")
    assert "cgroup2" in one_line(bare.gpufence("demo"))


def test_sim_has_a_daemon_and_minors_out_of_pci_order(bare):
    status = json.loads(bare.output(GPUFENCE, "sim", "--", "gpufence", "status", "--json"))
    assert status["armed"]
    assert [gpu["device"][-1] for gpu in status["gpus"]] == ["2", "3", "0", "1"]


def test_sim_passes_input_and_exit_status(bare):
    assert bare.gpufence("sim", "sh", "-c", "read -r n; exit $n", stdin="7\n").returncode == 7
    assert "cannot run" in one_line(bare.gpufence("sim", "/no/such/command"), 127)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_sim_leaves_nothing_behind(bare, how):
    before = footprint(bare)
    sim = bare.start(GPUFENCE, "sim", "sh", "-c", "setsid sleep 600 & echo ready; sleep 600")
    sim.await_output("ready")
    assert footprint(bare) != before
    sim.signal(how)
    sim.wait()
    until(lambda: footprint(bare) == before, "the clean-up")


def test_the_node_has_a_terminal_of_its_own_outside_the_fence(bare):
    script = """
        trap 'exit 4' INT
        stty size; tty; echo fds $(ls /proc/self/fd)
        gpufence run --gpus none sh -c 'read -r word </dev/tty; echo "got $word" >/dev/stdout'
        while :; do sleep 0.05; done
    """
    leaky = ["sh", "-c", 'exec "$@" 9<&0', "sh", GPUFENCE, "sim", "sh", "-c", script]
    screen, status = bare.call(converse, leaky, [("fds", "it\n"), ("got it", "\x03")])
    assert "33 111\r\n/dev/pts/266\r\nfds 0 1 2 3\r\n" in screen
    assert status == 4


@pytest.mark.cold
def test_a_node_with_the_hosts_gpus_has_those_of_an_outer_node(bare):
    inner = (GPUFENCE, "sim", "--node", "host", "--", GPUFENCE, "run", "--gpus", "0", "sh", "-c")
    script = "for n in 0 1 2 3; do (: <>/dev/nvidia$n) 2>/dev/null && echo $n; done; true"
    assert bare.output(*inner, script) == "2\n" and bare.opens() == ALL
