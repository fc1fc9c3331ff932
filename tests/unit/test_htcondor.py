from dataclasses import replace
from pathlib import Path

import pytest

from gpufence.errors import RefusedError, SchedulerError
from gpufence.schedulers.api import Verdict
from gpufence.schedulers.htcondor import ads, integrate, starters
from support.node import UUIDS

from .gpus import GPUS


def slot(assigned, **attributes):
    ad = {"name": "slot1_1@node", "state": "Claimed", "jobid": "7.0", "assignedgpus": assigned}
    return {**ad, **attributes}


def assigned(ad, gpus=GPUS, others=()):
    return ads.assignment(ad, [ad, *others], gpus)


@pytest.mark.parametrize(
    "ad",
    [
        slot("GPU-c2223334"),
        slot(UUIDS[2]),
        slot("CUDA2"),
        slot("GPU-c2223334,GPU-c2223334"),
        slot("CUDA0", gpus_cuda0={"deviceuuid": UUIDS[2][4:]}),
        slot("CUDA0", gpus_cuda0={"deviceuuid": UUIDS[2]}),
        slot("CUDA0", gpus_cuda0={"devicepcibusid": "0000:42:00.0"}),
        slot("CUDA0", cuda0deviceuuid=UUIDS[2][4:]),
    ],
)
def test_every_form_of_id(ad):
    assert assigned(ad).gpus == (GPUS[2],)


def test_the_pci_address_serves_only_where_the_driver_gives_no_uuid():
    ad = slot(
        "GPU-ee223334", gpus_gpu_ee223334={"deviceuuid": "ee22", "devicepcibusid": "0000:41:00.0"}
    )
    assert assigned(ad, [replace(gpu, uuid=None) for gpu in GPUS]).gpus[0].index == 1
    with pytest.raises(RefusedError, match="unknown GPU 'ee22'"):
        assigned(ad)


@pytest.mark.parametrize(
    ("ad", "words"),
    [
        (slot("MIG-a0223300", gpus_mig_a0223300={"devicepcibusid": "0000:40:00.0"}), "MIG"),
        (slot("CUDA0", cuda0deviceuuid="MIG-a0", cuda0devicepcibusid="0000:40:00.0"), "MIG"),
        (slot("OCL0"), "unknown GPU 'OCL0'"),
        (slot("CUDA0", state="Preempting"), "being evicted"),
        (slot("CUDA0", partitionableslot=True), "partitionable"),
        (slot(None, gpus=1), "nothing says which"),
        (slot("", gpus=1), "nothing says which"),
    ],
)
def test_it_refuses_rather_than_guess(ad, words):
    with pytest.raises(RefusedError, match=words):
        assigned(ad)


def test_only_the_sites_own_list_declares_sharing():
    ad = slot("CUDA0,CUDA1", dynamicslot=True, detectedgpus=4)
    parent = slot("CUDA0,CUDA1,CUDA1")
    lookalikes = [slot("CUDA0", dynamicslot=True), slot("CUDA0", backfillslot=True)]
    assert assigned(ad, others=[parent, *lookalikes]).shared == (GPUS[1].address,)
    assert assigned({**ad, "detectedgpus": "CUDA0, CUDA0, CUDA1"}).shared == (GPUS[0].address,)


def test_a_slot_is_found_by_its_whole_name():
    assert ads.find_slot([slot("CUDA0")], "slot1") is None
    with pytest.raises(SchedulerError, match="2 slots named slot1_1"):
        ads.find_slot([slot("CUDA0")] * 2, "slot1_1")


def test_an_offline_gpu_is_left_out_only_for_a_job_that_was_matched_without_it():
    ad = slot("CUDA0,CUDA1", offlinegpus="CUDA0")
    assert ads.assignment(ad, [ad], GPUS, withheld=["CUDA0"]).gpus == (GPUS[1],)
    assert ads.assignment(ad, [ad], GPUS).gpus == (GPUS[0], GPUS[1])


@pytest.mark.parametrize(
    ("attributes", "verdict"),
    [
        ({"activity": "Suspended"}, Verdict.RUNS),
        ({"activity": "Retiring"}, Verdict.RUNS),
        ({"backfillslot": True}, Verdict.YIELDS),
        ({"state": "Preempting", "activity": "Vacating"}, Verdict.VACATES),
        ({"state": "Preempting", "activity": "Killing"}, Verdict.IS_KILLED),
        ({"state": "Unclaimed"}, Verdict.IS_UNKNOWN),
    ],
)
def test_what_a_slots_state_says_of_its_job(attributes, verdict):
    assert ads.job_state(slot("CUDA0", **attributes), [], GPUS).verdict is verdict


def test_the_slot_on_a_starters_command_line():
    assert starters.slot_name(["condor_starter", "-a2", "x", "-a", "slot1_1", "ap"]) == "slot1_1"
    assert starters.slot_name(["condor_starter", "-a", "7.0", "-slot-name", "gpu2", "ap"]) == "gpu2"
    with pytest.raises(RefusedError):
        starters.slot_name(["condor_starter", "-a", '" || true || "'])


OLD, NEW = "/htcondor/condor_var_execute_slot1_1@node", "/htcondor/_var_execute_slot1_1@node"


def owner(path):
    return 1000 if path.startswith((OLD, f"{NEW}.slice", f"{NEW}/sshd", "/user/1000")) else 0


@pytest.mark.parametrize(
    ("path", "leased"),
    [
        (OLD, OLD),
        (f"{OLD}/sshd", OLD),
        (f"{OLD}/sshd.slice", OLD),
        (f"{NEW}.slice/x.scope", f"{NEW}.slice"),
        (f"{NEW}.slice/made_by_the_job_slot1_1@node.slice", f"{NEW}.slice"),
        (f"{NEW}/sshd.slice/sshd.scope", f"{NEW}/sshd.slice"),
    ],
)
def test_the_jobs_cgroup_in_both_layouts(path, leased):
    assert starters.job_cgroup(path, "slot1_1", owner) == leased


@pytest.mark.parametrize(
    "path",
    ["/", "/condor.service", "/htcondor/_execute_slot1_11@node", "/user/1000/x_slot1_1@node"],
)
def test_no_other_cgroup_passes_for_the_jobs(path):
    with pytest.raises(RefusedError, match="did not make"):
        starters.job_cgroup(path, "slot1_1", owner)


def settings(site):
    text = integrate.configuration(Path("/opt/bin/gpufence-htcondor-wrapper"), site)
    lines = (
        line.partition("=") for line in text.splitlines() if "WRAPPER" in line or "Disk" in line
    )
    lines = (line for line in lines if not line[0].startswith("#"))
    return {name.strip().upper(): value.strip() for name, _, value in lines}


def test_integrate_replaces_and_chains_every_wrapper_that_the_site_set():
    ours = "/opt/bin/gpufence-htcondor-wrapper"
    assert settings({}) == {"USER_JOB_WRAPPER": ours}
    merged = settings({"USER_JOB_WRAPPER": "/all", "SLOT_TYPE_2.USER_JOB_WRAPPER": "/two"})
    assert merged["USER_JOB_WRAPPER"] == merged["SLOT_TYPE_2.USER_JOB_WRAPPER"] == ours
    assert merged["ENVIRONMENT_VALUE_FOR_UNASSIGNEDDISK"] == "/all"
    assert merged["SLOT_TYPE_2.ENVIRONMENT_VALUE_FOR_UNASSIGNEDDISK"] == "/two"
    assert settings(merged) == merged
