"""Slurm's files and output, and the lines that `integrate` prints."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufence.errors import SchedulerError, UnusableGpuError
from gpufence.model import Gpu
from gpufence.node import inventory
from gpufence.schedulers.installed import hook_path
from gpufence.schedulers.slurm import books, controller, gres, hostlist, integrate
from gpufence.schedulers.slurm.controller import Record, Use
from gpufence_hooks.slurm import HOOKS, SlurmError
from gpufence_hooks.slurm.conf import Conf
from gpufence_hooks.slurm.drains import NodeState

OURS = {key: Path("/opt/bin", name) for key, name in HOOKS.items()}
OLD, NEW = (22, 5), (24, 11)


def record(kind, count, files):
    return f"slurmd: Gres Name={kind} Type=(null) Count={count} Index=9 ID=1 File={files} Links=\n"


def conf_of(directory, text):
    (directory / "slurm.conf").write_text(text, newline="")
    return Conf(directory / "slurm.conf")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", []),
        ("n[08-10],login", ["n08", "n09", "n10", "login"]),
        (
            "/dev/nvidia[3,0-1],/dev/gpuX",
            ["/dev/nvidia3", "/dev/nvidia0", "/dev/nvidia1", "/dev/gpuX"],
        ),
        ("r[1-2]n[9-10]-ib", ["r1n9-ib", "r1n10-ib", "r2n9-ib", "r2n10-ib"]),
    ],
)
def test_hostlists(text, names):
    assert hostlist.expand(text) == names
    assert all(hostlist.includes(text, name) for name in names)
    assert not any(hostlist.includes(text, name) for name in ("n8", "n0", "n080", "log", "r1n1-ib"))


@pytest.mark.parametrize("text", ["n[1-", "n[2-1]", "n[]", "a,,b", "n[1--2]", "n[0-999999]"])
def test_a_bad_hostlist_is_refused(text):
    with pytest.raises(SchedulerError, match="cannot read Slurm's list"):
        hostlist.expand(text)


@given(st.text("n01,-[]", max_size=12), st.text("n01-", max_size=5))
def test_a_hostlist_includes_what_it_expands_to(text, name):
    try:
        names = hostlist.expand(text)
    except SchedulerError:
        return
    assert hostlist.includes(text, name) == (name in names)


def test_positions_follow_slurmds_list_and_not_its_index():
    output = (
        "slurmd: warning: A line in gres.conf for GRES gpu has 1 more configured than expected\n"
        + record("shard", 0, "/dev/nvidia7")
        + record("GPU", 2, "/dev/nvidia[7,2]")
        + record("nic", 1, "/dev/mlx0")
        + record("gpu", 1, "/dev/nvidia0,/dev/nvidia-caps/nvidia-cap[12-13]")
        + "[00:00.000] Gres Name=gpu Type=a Count=1 Index=1 ID=1 File=/dev/nvidia1 (null)"
    )
    devices = gres.parse(output)
    assert [files[0] for files in devices.files] == [f"/dev/nvidia{minor}" for minor in "7201"]
    assert devices.others == {"nic": [["/dev/mlx0"]]} and not devices.has_one_type
    assert not devices.can_share and gres.parse(record("mps", 100, "/dev/nvidia0")).can_share
    with pytest.raises(UnusableGpuError, match="names GPU 4, and slurmd -G lists 4"):
        gres.resolve(("gpu", 4), devices, [])
    with pytest.raises(SchedulerError, match="counts 3 GPUs"):
        gres.parse(record("gpu", 3, "/dev/nvidia[0-1]"))


def test_a_file_is_known_by_its_device_numbers(tmp_path, monkeypatch):
    null = os.stat("/dev/null").st_rdev
    monkeypatch.setattr(inventory.nvidia, "gpu_major", lambda _: os.major(null))
    gpu = Gpu("0000:40:00.0", 0, None, os.major(null), os.minor(null))
    (tmp_path / "nvidia7").symlink_to("/dev/null")

    def resolve(*files):
        return gres.resolve(("gpu", 0), gres.DeviceList([list(map(str, files))], False), [gpu])

    assert resolve(tmp_path / "nvidia7") == resolve("/dev/tty", "/dev/null") == gpu
    assert resolve("/dev/tty") is None
    for files, why in (
        (["/dev/zero"], "not one GPU"),
        (["/dev/null", "/dev/zero"], "capabilities of no MIG instance of GPU 0"),
        ([tmp_path], "not a character device"),
        ([tmp_path / "gone"], "cannot find"),
    ):
        with pytest.raises(UnusableGpuError, match=why):
            resolve(*files)


@pytest.mark.parametrize(
    ("text", "use"),
    [
        ("", (0, set(), set())),
        ("(null)", (0, set(), set())),
        ("gpu:2", (2, None, set())),
        ("gpu:0", (0, set(), set())),
        ("gpu:2(IDX:0-1)", (2, {0, 1}, set())),
        ("gpu(IDX:3)", (1, {3}, set())),
        ("gpu:a100:2(IDX:0,2),gpu:2080:1(IDX:3),nic:1(IDX:1)", (3, {0, 2, 3}, set())),
        ("gpu:a100_1g.5gb:4(S:0-1),gpu:v100:no_consume:2,bandwidth:4G", (6, None, set())),
        ("gpu:(null):0(IDX:N/A),shard:(null):6(4/4,0/4,2/4)", (0, set(), {0, 2})),
        ("gpu:1(IDX:0),shard:1(-/1,1/1),mps:50(IDX:2)", (1, {0}, {1, 2})),
        ("gpu:t4:1(IDX:0),gpu:a40:0(IDX:)", (1, {0}, set())),
        ("gpu:0(IDX:1)", (0, set(), {1})),
    ],
)
def test_the_use_of_gpus(text, use):
    assert controller.parse_use(text) == use


def test_case_33_a_node_counts_shares_for_each_type_apart():
    booked = "gpu:t4:0(IDX:N/A),shard:t4:0(0/2),shard:a40:3(1/2,0/2,2/2)"
    assert controller.parse_use(booked, ["t4", "a40", "a40", "a40"]).shared == {1, 3}
    assert controller.parse_use(booked, ["a40", "t4", "a40", "a40"]).shared == {0, 3}


def test_only_the_lines_after_a_jobs_first_time_count():
    real = "     Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:2)\n"
    forged = real.replace("IDX:2", "IDX:3").replace("1-2", "1-3")
    text = f"JobId=1 JobName=\n{forged}   SubmitTime=MARK1\n{real}   Comment=\n{forged}"
    found = [controller.parse_job_gres(text, node, "MARK") for node in ("n2", "n3")]
    assert found == ["gpu:1(IDX:2)", None]


def test_the_places_of_a_job_include_other_gres_that_hold_gpus():
    text = "Big:1(IDX:1),nic:1(IDX:0),gpu:t4:1(IDX:0),gpu:a40:2(IDX:2-3)"
    assert controller.parse_places(text, ["Big"]) == {("Big", 1), *(("gpu", n) for n in (0, 2, 3))}
    with pytest.raises(SchedulerError, match="does not say which"):
        controller.parse_places("gpu(CNT:2),gpu:2", [])


def test_the_queue():
    lines = (
        "8|7_1|RUNNING|1000|alice|n[1-2]|N/A|gres/gpu:sharded:1|N/A|N/A|\n"
        "9|9|COMPLETING|1001|bob|n1|N/A|gres:nic:1,gres:shard:2|N/A|N/A|\n"
    )
    running, completing = controller.parse_queue(lines)
    assert (running.own_name, running.shares, completing.shares) == ("7_1", False, True)
    assert running.runs_on("n2") and not running.runs_on("n3") and not completing.runs_on("n1")
    with pytest.raises(SchedulerError, match="cannot read"):
        controller.parse_queue("slurm_load_jobs error\n")


@pytest.mark.parametrize(
    ("booked", "found"),
    [
        ("gpu:2(IDX:0-1)", {}),
        ("gpu:2", {}),
        ("gpu:3(IDX:0-1,3)", {"booked-for-nobody": "Slurm's GPU 3"}),
        ("gpu:4", {"booked-for-nobody": "Slurm's GPU 2, Slurm's GPU 3"}),
        ("gpu:3", {"booked-for-nobody": "1 of Slurm's GPU 2, Slurm's GPU 3"}),
        ("gpu:1(IDX:0)", {"not-booked": "Slurm's GPU 1"}),
        ("gpu:1", {"not-booked": "1 of Slurm's GPU 0, Slurm's GPU 1"}),
    ],
)
def test_the_nodes_books_against_the_jobs(booked, found):
    jobs = {Record("1", "1", "RUNNING", 1, "alice", "n1", False): Use(2, {0, 1}, frozenset())}
    node = books.Books("n1", [None] * 4, jobs, controller.parse_use(booked), {})
    findings = books.compare(node)
    assert {each.kind: each.message.rpartition(": ")[2] for each in findings} == found


@pytest.mark.parametrize(
    ("state", "reason", "ours", "anothers"),
    [
        ("IDLE", "", False, False),
        ("MIXED+DRAIN", "gpufence: pid 7 ([a@b]) [root@2026-01-01T00:00:00]", True, False),
        ("IDLE+DRAIN", "NHC: gpufence: is down [root@2026-01-01T00:00:00]", False, True),
        ("DOWN+NOT_RESPONDING", "Not responding [slurm@2026-01-01T00:00:00]", False, True),
    ],
)
def test_whose_drain_it_is(state, reason, ours, anothers):
    text = (
        f"NodeName=n1\n   Gres=nic:1,gpu:4\n   State={state} ThreadsPerCore=1\n   Reason={reason}\n"
    )
    node = NodeState.parse(text)
    assert (node.is_ours, node.is_anothers, node.offers_gpus) == (ours, anothers, True)
    assert node.reason == reason.rpartition(" [")[0]


def test_slurm_conf_as_sites_write_it(tmp_path):
    (tmp_path / "lab.conf").write_text('taskprolog = "/a b/c\\#1" # not=this\n')
    lines = ("ClusterName=Lab Prolog=/a", "Prolog=\\", "/b", "#Prolog=/c", "  INCLUDE %c.conf")
    conf = conf_of(tmp_path, "\r\n".join([*lines, "KillWait=9"]))
    assert conf.all("Prolog") == ["/a", "/b"] and conf.last("KillWait") == "9"
    assert conf.last("TaskProlog") == "/a b/c#1" and conf.all("not") == []
    for text, why in (("Include slurm.conf", "includes itself"), ("Include x", "cannot read .*/x")):
        with pytest.raises(SlurmError, match=why):
            conf_of(tmp_path, text)


@pytest.mark.parametrize("version", [OLD, NEW])
def test_integrate_keeps_what_the_site_set_however_often_it_runs(tmp_path, version):
    site = (
        "PrologFlags=DeferBatch,nohold\nProlog=/p/*\nEpilog=/e\nTaskProlog=/old\nTaskProlog=/t\n"
        "HealthCheckProgram=/h\nHealthCheckInterval=300"
    )
    lines = integrate.configuration(OURS, conf_of(tmp_path, site), version)
    merged = conf_of(tmp_path, site + lines)
    assert (merged.last("PrologFlags"), merged.last("HealthCheckInterval")) == (
        "DeferBatch,Contain",
        "300",
    )
    assert {key: merged.last(key) for key in OURS} == {key: str(OURS[key]) for key in OURS}
    by_slurm_or_us = ["/p/*", "/e"] if version == OLD else ["", ""]
    assert [merged.chained(key) for key in OURS] == [*by_slurm_or_us, "/t", "/h"]
    assert integrate.configuration(OURS, merged, version) == lines
    alone = integrate.configuration(OURS, conf_of(tmp_path, lines), version)
    assert [conf_of(tmp_path, alone).chained(key) for key in OURS] == [*by_slurm_or_us, "/t", "/h"]


def test_with_pyxis_there_is_no_task_prolog(tmp_path, monkeypatch):
    conf_of(tmp_path, "TaskPlugin=task/cgroup")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    (tmp_path / "plugstack.conf").write_text("# pyxis\ninclude *.spank\n")
    assert "\nTaskProlog=" in integrate.integrate().configuration
    (tmp_path / "a.spank").write_text("required /usr/lib/slurm/spank_pyxis.so\n")
    found = integrate.integrate()
    assert "TaskProlog" not in found.configuration
    assert "set ConstrainDevices=yes" in "".join(found.warnings)
    (tmp_path / "cgroup.conf").write_text("ConstrainDevices=yes")
    assert "ConstrainDevices" not in "".join(integrate.integrate().warnings)


def test_task_prolog_fails_no_task_whatever_options_its_shell_inherits(tmp_path):
    conf_of(tmp_path, "ClusterName=lab\n")
    environment = {"SLURM_CONF": f"{tmp_path}/slurm.conf", "SHELLOPTS": "errexit:nounset:pipefail"}
    hook = hook_path(HOOKS["TaskProlog"])
    result = subprocess.run(["bash", "--posix", hook], env=environment, capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


@pytest.mark.parametrize(
    ("site", "warning"),
    [
        ("ProctrackType=proctrack/linuxproc", "proctrack/cgroup"),
        (f"Prolog={OURS['Prolog']}", "the hooks run twice"),
        ("PrologFlags=NoHold", "loses NoHold"),
        ("HealthCheckProgram=/nhc", "/nhc had no HealthCheckInterval"),
        ("HealthCheckNodeState=NONDRAINED_IDLE,CYCLE", "not resumed"),
        ("HealthCheckNodeState=CYCLE\nPrologFlags=X11", "^$"),
    ],
)
def test_integrate_warns(tmp_path, site, warning):
    assert re.search(warning, "".join(integrate.warnings_about(conf_of(tmp_path, site))))
