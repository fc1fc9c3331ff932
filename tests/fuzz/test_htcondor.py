"""Slot ads, starters' command lines and cgroups, and what gpufence writes for the startd."""

import asyncio
import json
import os
import re
from unittest import mock

from hypothesis import example, given
from hypothesis import strategies as st

from gpufence.errors import RefusedError, SchedulerError
from gpufence.model import Quarantine, is_within
from gpufence.node import processes
from gpufence.schedulers.htcondor import ads, advert, offline, starters
from gpufence.schedulers.htcondor.startd import Startd
from unit.gpus import GPUS

from .damage import DEEP, HUGE_NUMBER, damaged, damaged_json, emptied, promptly, write

SELF = processes.identify(os.getpid())
SLOT = "slot1_1"


@st.composite
def slots(draw):
    """An ad as condor_status prints it, and its GPUs. CUDA's order is not PCI's."""
    cuda_order = draw(st.permutations(GPUS))
    chosen = draw(st.lists(st.sampled_from(GPUS), min_size=1, max_size=3, unique=True))
    style = draw(st.sampled_from(["short", "long", "nested", "flat"]))
    key = draw(st.sampled_from(["DeviceUuid", "DevicePciBusId"]))
    ad, ids = {"Name": f"{SLOT}@node", "State": "Claimed", "JobId": "7.0", "GPUs": len(chosen)}, []
    for gpu in chosen:
        name = {"short": gpu.short_id, "long": gpu.uuid}.get(style, f"CUDA{cuda_order.index(gpu)}")
        value = gpu.uuid[4:] if key == "DeviceUuid" else gpu.address
        if style == "flat":
            ad[name + key] = value
        else:
            ad[f"GPUs_{name.replace('-', '_')}"] = {key: value}
        ids.append(name)
    ad["AssignedGPUs"] = draw(st.sampled_from([",", ", "])).join(ids)
    return ad, tuple(gpu for gpu in GPUS if gpu in chosen)


ANSWERS = slots().map(lambda each: [each[0]])


def read_ads(output):
    startd = Startd(SELF)
    startd._run = startd._address = lambda *_: output
    return asyncio.run(startd.slot_ads(SLOT))


@given(slots(), st.integers(0, 2))
def test_a_slot_has_the_gpus_of_its_ad(slot, indent):
    ad, gpus = slot
    other = {"Name": f"{SLOT}1@node", "State": "Claimed", "AssignedGPUs": "CUDA0,CUDA3"}
    found = read_ads(json.dumps([other, ad], indent=indent))
    assignment = ads.assignment(ads.find_slot(found, SLOT), found, GPUS)
    assert (assignment.job_id, assignment.gpus) == ("7.0", gpus)


@given(damaged(ANSWERS.map(json.dumps)) | damaged_json(ANSWERS).map(json.dumps))
@example(DEEP)
@example(f"[{HUGE_NUMBER}]")
@example('[{"State": "Claimed"}]')
def test_a_damaged_ad_gives_no_gpu_that_it_does_not_name(output):
    for slot in (SLOT, "None"):
        with promptly(SchedulerError, RefusedError):
            found = read_ads(output)
            assert set(ads.gpus_by_id(found, GPUS).values()) <= {*GPUS, None}
            if ad := ads.find_slot(found, slot):
                state = ads.job_state(ad, found, GPUS)
                assignment = ads.assignment(ad, found, GPUS)
                assert state.assignment == assignment
                for gpu in assignment.gpus:
                    names = (gpu.uuid[4], gpu.address[5:], str(gpu.index))
                    assert re.search(f'(["-]|cuda|[:, ])0*({"|".join(names)})', output, re.I)


@given(damaged(st.just(f"condor_starter\0-f\0-a\0{SLOT}\0-slot-name\0{SLOT}\0ap")))
def test_a_slots_name_can_stand_in_a_constraint(command_line):
    with promptly(RefusedError):
        name = starters.slot_name(command_line.split("\0"))
        assert name in command_line.split("\0") and not re.search(r'[^!-~]|[",\\]', name)


JOB = f"/system.slice/htcondor/_var_execute_{SLOT}@node.slice"
CGROUP_NAMES = st.sampled_from(["sshd.slice", f"x_{SLOT}@node", "_slot2@node", "a\rb", " ", "@"])


@given(st.lists(CGROUP_NAMES, max_size=5).map(lambda names: "".join(f"/{n}" for n in names)))
def test_no_cgroup_that_a_user_names_passes_for_the_jobs(below):
    def owner(path):
        return 1000 if is_within(path, JOB) or is_within(path, "/user") else 0

    assert starters.job_cgroup(JOB + below, SLOT, owner) == JOB
    for path, slot in ((f"/user{below}", SLOT), (JOB + below, "slot2")):
        with promptly(RefusedError):
            raise AssertionError(starters.job_cgroup(path, slot, owner))


IDS = st.sets(st.sampled_from(["CUDA0", "GPU-a0223334", "MIG-GPU-a0/1/0"]), min_size=1)


@given(damaged(st.just(f"{offline.MACRO_PREFIX}1 = CUDA1,CUDA2\n")), IDS)
@example(f"{offline.MACRO_PREFIX}{HUGE_NUMBER} = CUDA1\n", {"CUDA0"})
@example(f"{offline.MACRO_PREFIX}1 = $(x) \\\n", {"CUDA0"})
def test_the_offline_file_is_sound_again_after_damage(scratch, text, ids):
    startd = Startd(SELF)
    startd.reconfigure = lambda: None
    startd.slot_ads = lambda: asyncio.sleep(0, [{"offlinegpus": ",".join(ids)}])
    file = write(emptied(scratch) / "offline", text)
    with mock.patch.object(offline, "FILE", file), promptly():
        asyncio.run(offline.set_ids(startd, ids))
        assert offline.is_on_file(startd)
    *others, own = file.read_text().splitlines()
    assert own == f"{offline.MACRO_PREFIX}{SELF.pid} = {','.join(sorted(ids))}"
    assert all(re.fullmatch(r"\w+ = [\w./:,-]*", line, re.ASCII) for line in others)


HOSTILE = damaged(st.just('pid 7 (a"\nStart = $$(x)\\)'))


@given(st.none() | HOSTILE, HOSTILE, HOSTILE)
def test_no_text_of_a_jobs_adds_to_the_nodes_ad(problem, reason, user):
    output = advert.cron_output("enforce", problem, [Quarantine(GPUS[0], reason)], [], [user])
    ready, *lines, end = output.decode("ascii").splitlines()
    assert (ready, end) == (f"GpufenceReady = {'false' if problem else 'true'}", "- update:true")
    assert len(lines) == 6
    assert all(re.fullmatch(r'Gpufence\w+ = "[ !#%-\[\]-~]{0,2000}"', line) for line in lines)
