"""`status --watch`, metrics, completion, and text that a job has chosen."""

import json
import os
import re
import signal
import subprocess
from importlib import metadata

import pytest

from support.node import GPUFENCE, TESTS, UUIDS, one_line

PROMTOOL = TESTS.parent / "build/promtool/usr/bin/promtool"
ALERTS = TESTS.parent / "packaging/prometheus/gpufence-alerts.yml"
VERSION = metadata.version("gpufence")
HOSTILE = '\x1b]0;x\x07[red]"\\\u202e\x9b'


def promtool(*arguments, text=""):
    result = subprocess.run([PROMTOOL, *arguments], input=text, capture_output=True, text=True)
    assert result.returncode == 0, result


def samples(text):
    promtool("check", "metrics", text=text)
    return {name: float(value) for name, value in re.findall(r"^(gpufence_.*) (\S+)$", text, re.M)}


def on_a_terminal(argv, until):
    """What it prints on a pty, up to some text."""
    outer, inner = os.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200", "LINES": "50"}
    process = subprocess.Popen(argv, stdin=inner, stdout=inner, stderr=inner, env=environment)
    os.close(inner)
    seen = b""
    while until.encode() not in seen:
        seen += os.read(outer, 1 << 16)
    process.kill()
    process.wait()
    return seen.decode()


def test_metrics_with_and_without_the_daemon(node):
    node.opens("/dev/nvidia0")
    node.hold("/dev/nvidia2", cgroup=node.grant("gone", "0"))
    node.release("gone")
    node.grant("a", "1")
    node.gpufence("run", "--gpus", "1", "true")
    node.output(GPUFENCE, "quarantine", "3", "--reason", "ECC")
    node.log()
    node.output(GPUFENCE, "metrics", "--output", "/run/gpufence.prom")
    text = node.output("cat", "/run/gpufence.prom", user="bob")
    assert (
        samples(text).items()
        >= {
            "gpufence_guard_armed": 1,
            'gpufence_mode{mode="enforce"}': 1,
            f'gpufence_gpu_state{{gpu="3",state="quarantined",uuid="{UUIDS[3]}"}}': 1,
            f'gpufence_gpu_state{{gpu="3",state="free",uuid="{UUIDS[3]}"}}': 0,
            'gpufence_gpu_lease{alias="",global_id="",gpu="1",group="",lease="a",submitter="",'
            f'user="root",uuid="{UUIDS[1]}"}}': 1,
            "gpufence_ready": 1,
            "gpufence_leases_total": 2,
            "gpufence_refusals_total": 1,
            "gpufence_kills_total": 1,
            'gpufence_denials_total{where="outside_jobs"}': 1,
            "gpufence_handover_seconds_count": 1,
        }.items()
    )
    promtool("check", "rules", ALERTS)
    both = text + node.output(GPUFENCE, "metrics", "--doctor")
    assert all(name in both for name in re.findall(r"gpufence_\w+", ALERTS.read_text()))
    assert f'gpufence_info{{daemon_version="{VERSION}",' in text
    assert "gpufence_gpu_lease{" not in node.gpufence("metrics", user="bob").stdout
    assert "no directory" in one_line(node.gpufence("metrics", "--output", "/absent/x.prom"))

    node.stop_daemon()
    down = {"gpufence_daemon_up": 0, "gpufence_guard_armed": 1, "gpufence_ready": 0}
    down[f'gpufence_info{{daemon_version="",node="",version="{VERSION}"}}'] = 1
    modes = {name: value for name, value in samples(text).items() if "gpufence_mode" in name}
    assert samples(node.output(GPUFENCE, "metrics")) == down | modes


def test_metrics_say_whether_gpu_jobs_can_start(node):
    def is_ready():
        return samples(node.output(GPUFENCE, "metrics"))["gpufence_ready"]

    node.grant("busy", "0")
    for gpu in "123":
        node.output(GPUFENCE, "quarantine", gpu, "--reason", "ECC")
    assert is_ready()
    node.release("busy")
    node.output(GPUFENCE, "quarantine", "0", "--reason", "ECC")
    assert not is_ready()
    node.output(GPUFENCE, "resume", "0")

    node.sh("rm /run/gpufence/ledger.json; mkdir /run/gpufence/ledger.json")  # so no save succeeds
    assert node.gpufence("run", "--gpus", "0", "true").returncode != 0 and not is_ready()
    node.sh("rmdir /run/gpufence/ledger.json")
    node.until(is_ready, "a save")

    node.reload('mode = "audit"')
    node.stop_daemon()
    assert is_ready()


def test_metrics_count_doctors_findings_by_kind(node):
    kind = 'gpufence_doctor_findings{kind="open-configuration"}'
    assert kind not in samples(node.output(GPUFENCE, "metrics", "--doctor"))
    node.reload('mode = "audit"')
    node.sh("chown alice /etc/gpufence /etc/gpufence/gpufence.toml")
    found = samples(node.output(GPUFENCE, "metrics", "--doctor"))
    assert (found[kind], found['gpufence_doctor_notes{kind="audit-mode"}']) == (2, 1)
    assert found["gpufence_doctor_unchecked"] == 0
    # node_exporter refuses a series that is in two files.
    assert not found.keys() & samples(node.output(GPUFENCE, "metrics")).keys()
    of_a_user = samples(node.gpufence("metrics", "--doctor", user="bob").stdout)
    assert of_a_user["gpufence_doctor_unchecked"] > 0


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_watching_shows_each_change_and_outlasts_the_daemon(node, options):
    watcher = node.start(GPUFENCE, "status", "--watch", *options)
    watcher.await_output("free")
    node.grant("newcomer", "0")
    watcher.await_output("newcomer")
    node.stop_daemon()
    watcher.await_output("the guard is armed; the daemon does not answer")
    watcher.signal(signal.SIGINT)
    result = watcher.wait()
    assert (result.returncode, result.stderr, result.stdout.count("does not answer")) == (
        130,
        "",
        1,
    )


def test_colour_is_for_terminals(node):
    for watch in ((), ("--watch",)):
        assert "\x1b[32mfree" in node.call(on_a_terminal, [GPUFENCE, "status", *watch], "nvidia1")
    assert "\x1b" not in node.output(GPUFENCE, "status", env={"FORCE_COLOR": "1"})


def test_every_command_that_answers_can_answer_in_json(node):
    commands = [
        ("grant", "--cgroup", node.cgroup("/a"), "--name", "a", "--gpus", "0"),
        *(("status",), ("verify",), ("doctor",), ("metrics",), ("reload",), ("release", "a")),
        *(
            ("quarantine", "0", "--reason", "x"),
            ("resume", "0"),
            ("integrate", "slurm"),
            ("disarm",),
        ),
    ]
    for command in commands:
        assert json.loads(node.output(GPUFENCE, *command, "--json"))["format"] == 1


def test_bash_completes_commands_and_leases(node):
    node.grant("alpha", "0")
    script = """
        eval "$(gpufence completion bash)"
        for last in "ver" "release al"; do
            COMP_WORDS=(gpufence $last); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _gpufence_completion gpufence
        done
        echo "${COMPREPLY[@]}"
    """
    assert node.output("bash", "-c", script) == "verify alpha\n"


def test_a_jobs_text_is_inert_everywhere(bare):
    program = f"/run/{HOSTILE}\n".encode() + b"\xff"
    bare.call(os.symlink, b"/bin/sleep", program)
    outside, inside = bare.cgroup(f"/out{HOSTILE}\udcff"), bare.cgroup(f"/in{HOSTILE}")
    script = 'exec 9<>/dev/nvidia0; echo held; exec "$0" 600'
    bare.start("sh", "-c", script, os.fsdecode(program), user="bob", cgroup=outside).await_output(
        "held"
    )
    bare.sh("""sed -i 's/^alice/a"l\\\\\\\\\x1bice/' /etc/passwd; chown 61001 /sys/fs/cgroup/in*""")
    bare.start_daemon()
    bare.output(GPUFENCE, "grant", "--cgroup", inside, "--gpus", "0", "--name", "a")
    job = bare.start(os.fsdecode(program), "600", user="bob", cgroup=inside)
    bare.opens(user="bob", cgroup=outside)

    texts = {"metrics": bare.output(GPUFENCE, "metrics")}
    assert any('user="a\\"l' in name for name in samples(texts["metrics"]))
    commands = ["status", "verify", f"verify --pid {job.pid}", "doctor", "release a", "log"]
    for command in (*commands, "log --summary", "log --at 1s", "log --json"):
        result = bare.gpufence(*command.split())
        texts[command] = result.stdout + result.stderr
    texts["daemon"] = bare.daemon.peek().stderr
    texts["file"] = bare.sh("cat /var/log/gpufence/*")
    for command, text in texts.items():
        assert text.replace("\n", "").isprintable() and "Traceback" not in text, command
    for command in ("status", "verify", "doctor", "log", "log --summary", "daemon"):
        assert "\\x1b]0;x\\x07[red]" in texts[command], command
