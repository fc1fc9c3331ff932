"""Slurm's lists, output, files and cgroups."""

import getopt
import itertools
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpufence.errors import SchedulerError, UnusableGpuError
from gpufence.schedulers.slurm import controller, gres, hostlist, own_lines, steps
from gpufence.schedulers.slurm.controller import Record
from gpufence_hooks.slurm import SlurmError, slurmd
from gpufence_hooks.slurm.conf import Conf
from gpufence_hooks.slurm.drains import NodeState
from gpufence_hooks.slurm.refusals import QueuedJob

from .damage import ARABIC_ONE, HUGE_NUMBER, LONG, damaged, promptly, write

POSITIONS = st.sets(st.integers(0, 15), min_size=1, max_size=6)


def folded(numbers, width=1):
    """As 0-2,7."""
    groups = itertools.groupby(enumerate(sorted(numbers)), lambda each: each[1] - each[0])
    runs = ([f"{number:0{width}}" for _, number in run] for _, run in groups)
    return ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


@st.composite
def hostlists(draw):
    entries, names = [], []
    for stem in draw(st.lists(st.sampled_from(["n", "n1", "gpu-", "r0n"]), min_size=1, max_size=3)):
        entry, found = stem, [stem]
        for joint in draw(st.lists(st.sampled_from(["", "x", "0"]), max_size=2)):
            numbers, width = sorted(draw(POSITIONS)), draw(st.integers(1, 3))
            entry += f"[{folded(numbers, width)}]{joint}"
            found = [f"{name}{number:0{width}}{joint}" for name in found for number in numbers]
        entries.append(entry)
        names += found
    return ",".join(entries), names


@given(hostlists(), hostlists())
def test_a_hostlist_stands_for_its_names_and_no_others(own, other):
    text, names = own
    assert hostlist.expand(text) == names
    assert all(hostlist.includes(text, name) == (name in names) for name in names + other[1])


@given(damaged(hostlists().map(lambda each: each[0])), st.sampled_from(["n1", "n101", "gpu-07"]))
@example("n" + "[1-4000]" * 5000, "n1")
@example("n" + "[1-999999999]" * 40 + "x", "n" + "1" * 60)
@example("n[1]", f"n{HUGE_NUMBER}")
def test_a_damaged_hostlist_is_refused_or_read_one_way(text, name):
    with promptly(SchedulerError):
        hostlist.includes(text, name)
    with promptly(SchedulerError):
        names = hostlist.expand(text)
        assert hostlist.includes(text, name) == (name in names)


MARK = "5d41402abc4b2a76"


@st.composite
def uses(draw):
    """A GRES string, and what it says."""
    entries, whole, shared = [], set(), set()
    kinds = st.sampled_from(["gpu", "shard", "mps", "nic", "my-gpu", "v.gpu", "gpus"])
    for kind in draw(st.lists(kinds, max_size=4)):
        name = kind + draw(
            st.sampled_from(["", ":a100", ":2080", ":(null)", ":a_1g.5gb", ":x(r)_1"])
        )
        positions = draw(POSITIONS) - whole
        if kind == "shard":
            shares = ",".join(f"{int(at in positions)}/4" for at in range(16))
            entries.append(f"{name}:{len(positions)}({shares})")
        else:
            entries.append(f"{name}:{len(positions)}(IDX:{folded(positions) or 'N/A'})")
        whole |= positions if kind == "gpu" else set()
        shared |= positions if kind in gres.SHARED_KINDS else set()
    return ",".join(entries), (len(whole), whole, shared)


def job_text(use, name="a", mark=MARK):
    details = f"     Nodes=n[1-2] CPU_IDs=0-3 Mem=0 GRES={use}"
    return f"JobId=7 JobName={name}\n   SubmitTime={mark}1\n{details}\n   Comment={name}\n"


@given(uses())
@example(("my-gpu:1(IDX:3)", (0, set(), set())))
def test_a_gres_string_gives_its_positions(use):
    text, wanted = use
    assert controller.parse_use(text) == wanted
    assert controller.parse_job_gres(job_text(text), "n2", MARK) == text


@given(damaged(uses().map(lambda each: each[0])))
@example(f"gpu:{HUGE_NUMBER}")
@example(f"gpu:{ARABIC_ONE}")
@example("g" * LONG + "(")
@example("gpu" + ":a" * LONG + "(")
def test_a_damaged_gres_string_gives_no_position_that_it_does_not_name(text):
    with promptly(SchedulerError):
        use = controller.parse_use(text)
        spans = set(re.findall(r"[:,]([0-9]{1,9})(?:-([0-9]{1,9}))?", text))
        for position in use.whole or ():
            assert any(int(first) <= position <= int(last or first) for first, last in spans)
        controller.parse_types(text)
        assert not use.amount or re.search("[0-9]", text)


@given(uses(), damaged(uses().map(lambda each: job_text(each[0], mark="guess"))))
def test_no_name_of_a_job_changes_its_gpus(use, name):
    with promptly():
        assert controller.parse_job_gres(job_text(use[0], name), "n1", MARK) == use[0]


RECORDS = st.builds(
    Record,
    st.integers(1, 2**32).map(str),
    st.sampled_from(["7", "7_2", "7+0"]),
    st.sampled_from(["RUNNING", "COMPLETING"]),
    st.integers(0, 2**32 - 2),
    st.sampled_from(["alice", "zoë", "LAB\\a b", "a\u2028b"]),
    st.sampled_from(["", "n1", "n[1-2],m3"]),
    st.booleans(),
)


def queue_text(records):
    return "".join(
        f"{r.id}|{r.own_name}|{r.state}|{r.uid}|{r.user}|{r.nodes}|N/A|"
        f"gres/{'shard' if r.shares else 'gpu:mps'}:1|N/A|N/A|\n"
        for r in records
    )


@given(st.lists(RECORDS, max_size=3))
def test_the_queue_gives_its_jobs(records):
    assert controller.parse_queue(queue_text(records)) == records


@given(damaged(st.lists(RECORDS, min_size=1, max_size=2).map(queue_text)))
@example("7|7|RUNNING||alice|n1|||||")
@example("|7|RUNNING|0|root|n1|||||")
@example(f"7|7|RUNNING|{HUGE_NUMBER}|alice|n1|||||")
@example(f"7|7|RUNNING|{ARABIC_ONE}|alice|n1|||||")
def test_a_damaged_queue_gives_no_job_or_uid_that_it_does_not_name(text):
    with promptly(SchedulerError):
        for record in controller.parse_queue(text):
            assert re.fullmatch("[0-9]+", record.id) and re.search(rf"\|0*{record.uid}\|", text)
            record.runs_on("n1")


@given(st.dictionaries(st.integers(1, 99).map(str), st.none() | st.text("1é|", min_size=1)))
def test_each_job_gets_its_own_account(accounts):
    text = "".join(f"{job}|{account or '(null)'}|\n" for job, account in accounts.items())
    assert {job: controller.parse_account(text, job) for job in accounts} == accounts
    assert controller.parse_account(text, "0") is None


def gres_line(kind, count, files):
    return f"slurmd: Gres Name={kind} Type=a Count={count} Index=9 ID=1 File={files} Links=\n"


@st.composite
def device_lists(draw):
    text, files = "slurmd: gpu/nvml: 4 GPU system device(s) detected\n", []
    for kind in draw(st.lists(st.sampled_from(["gpu", "nic", "mig", "count"]), max_size=4)):
        minors = sorted(draw(POSITIONS))
        pattern, paths = f"/none/nvidia[{folded(minors)}]", [f"/none/nvidia{n}" for n in minors]
        if kind == "count":
            text += "slurmd: Gres Name=gpu Type=(null) Count=2 ID=1 Links=(null) Flags=CountOnly\n"
        elif kind == "mig":
            text, files = text + gres_line("gpu", 1, pattern), [*files, paths]
        else:
            text += gres_line(kind, len(minors), pattern)
            files += [[path] for path in paths if kind == "gpu"]
    return text, files


@given(device_lists())
def test_slurmds_list_gives_each_position_its_files(listed):
    assert gres.parse(listed[0])[:2] == (listed[1], False)


@given(damaged(device_lists().map(lambda each: each[0])))
@example(gres_line("gpu", HUGE_NUMBER, "/none/a"))
@example(gres_line("gpu", 1, "/none/\0"))
@example("Gres Name=gpu Type=a Count=1 " * 20000)
def test_a_damaged_list_of_slurmds_is_refused_or_gives_files(text):
    with promptly(SchedulerError, UnusableGpuError):
        devices = gres.parse(text)
        assert all(devices.files)
        assert not any(gres.leasable(devices, []))


@pytest.mark.parametrize("count", ["", "-1", ARABIC_ONE])
def test_a_gpu_that_cannot_be_read_gives_its_position_to_no_other(count):
    with pytest.raises(SchedulerError, match="cannot read"):
        gres.parse(gres_line("gpu", count, "/dev/nvidia0") + gres_line("gpu", 1, "/dev/nvidia1"))


@given(
    st.sampled_from(["", "n1_", "a_b_"]),
    st.sampled_from(["0", "12", "batch", "extern"]),
    st.lists(st.sampled_from(["slurmstepd.scope/job_8/step_0/slurm", "step_1/user", "\r", "_"])),
)
def test_no_cgroup_that_a_task_names_changes_its_step(prefix, step, below):
    job = f"/system.slice/{prefix}slurmstepd.scope/job_7"
    assert steps.node_in_scope_name(job) == (prefix[:-1] or None)
    path = "/".join([job, f"step_{step}", "user", *below])
    assert steps.may_be_narrowed(path) == step.isdigit()
    assert steps._STEP.fullmatch(path).groups() == (job, step, "user")


SETTINGS = st.lists(
    st.tuples(st.sampled_from(["Prolog", "prolog", "Epilog"]), st.text("/a=#, é", max_size=6)),
    max_size=4,
)


@st.composite
def confs(draw):
    settings, text = draw(SETTINGS), ""
    for key, value in settings:
        quote = '"' if " " in value or not value else draw(st.sampled_from(["", '"']))
        equals = draw(st.sampled_from(["=", " = ", "=\\\n"]))
        end = draw(st.sampled_from(["\n", "\r\n", "\t", " # Prolog=no\n", "\n\n"]))
        text += key + equals + quote + value.replace("#", "\\#") + quote + end
    return text, settings


@given(confs(), st.booleans())
@example(("Prolog=/a\\", [("Prolog", "/a")]), False)
def test_slurm_conf_gives_its_settings(scratch, conf, is_included):
    text, settings = conf
    path = write(scratch / "part.conf", text)
    found = Conf(write(scratch / "slurm.conf", "Include part.conf") if is_included else path)
    for key in ("prolog", "epilog"):
        assert found.all(key) == [value for name, value in settings if name.lower() == key]


@given(damaged(confs().map(lambda each: f"Include part.conf\n#gpufence-chain a=/b\n{each[0]}")))
@example("Include a\0b")
@example("Include a\x1bb")
@example("a" * LONG)
def test_a_damaged_slurm_conf_gives_only_what_it_says(scratch, text):
    write(scratch / "part.conf", "KillWait=9")
    with promptly(SlurmError):
        values = Conf(write(scratch / "slurm.conf", text)).all("Prolog")
        assert all(set(value) <= set(text) and "\n" not in value for value in values)


@given(damaged(st.sampled_from(["slurm 24.11.5\n", "slurm-wlm 22.05.8\n"])))
@example(f"slurm {HUGE_NUMBER}.1")
@example("2" * LONG)
@example(f"slurm {ARABIC_ONE}.{ARABIC_ONE}")
def test_a_damaged_version_is_refused_or_named(text):
    with promptly(SlurmError):
        major, minor = slurmd.parse_version(text)
        assert re.search(rf"(?<![0-9])0*{major}\.0*{minor}(?![0-9])", text)


OPTIONS = st.sampled_from(
    ["-D", "-vv", "-Zs", "-G", "-N n1", "-DNn2", "-f /a", "-f/b", "-L -G", "-n -5", "--conf A=b"]
)


@given(st.lists(OPTIONS).map(lambda options: " ".join(options).split()))
@example(["-L", "-G"])
def test_slurmds_options_are_read_as_getopt_reads_them(arguments):
    wanted, _ = getopt.getopt(arguments, "bcCd:Df:GhL:Mn:N:svVZ", ["conf="])
    assert slurmd._options(arguments) == dict(wanted)


REASONS = damaged(st.just("gpufence: pid 7 ([a@b]) State=IDLE Gres=gpu:1"))


@given(st.sets(st.sampled_from(["IDLE", "DRAIN", "NOT_RESPONDING"]), min_size=1), REASONS)
@example({"DRAIN"}, "a [" + "@" * LONG)
def test_a_drains_reason_is_read_back_whatever_it_says(flags, reason):
    reason = reason.replace("\n", " ").strip() or "x"
    text = f"NodeName=n1\n   Gres=nic:1\n   State={'+'.join(sorted(flags))} Weight=1\n   Reason="
    with promptly():
        state = NodeState.parse(f"{text}{reason} [root@2026-01-01T00:00:00]\n")
    assert state == (flags, reason, False)


@given(damaged(st.just("7|7_2|PENDING|launch failed requeued held|a|b|\n8|7_3|RUNNING|None||\n")))
def test_a_damaged_line_of_squeues_names_no_job_that_it_does_not_list(text):
    with promptly():
        if job := QueuedJob.parse(text, "7"):
            assert f"\n7|{job.name}" in f"\n{text}"


@given(damaged(st.just(f"A=1\n{own_lines.HEADING}\nPrologFlags=X11\nHealthCheckInterval=9\nB=2")))
def test_no_line_of_slurm_conf_is_lost_when_ours_are_told_apart(text):
    with promptly():
        theirs, ours = own_lines.split(text)
    assert sorted(theirs + ours) == sorted(text)
