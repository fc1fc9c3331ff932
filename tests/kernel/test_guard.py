"""The five rules on the real kernel, with ancestors from the helper and from the BTF walk."""

import dataclasses
import os
from pathlib import Path

import pytest

from gpufence_bpf import features, maps, syscalls
from gpufence_bpf.asm import Helper, Register, assemble, call, leave, move
from gpufence_bpf.btf import Btf
from gpufence_bpf.errors import BpfError
from gpufence_bpf.guard import Guard
from gpufence_bpf.program import DeviceRange, Policy
from support.node import ALL, PROBE, UIDS, opened
from support.programs import cgroup_id, major

PINS, ROOT = Path("/sys/fs/bpf/gpufence"), Path("/sys/fs/cgroup")


def arm(walk, audit=False):
    found = features.detect()
    if walk:
        found = dataclasses.replace(found, walk=features.CgroupOffsets.read(Btf.of_kernel()))
    guard = Guard(PINS, ROOT)
    guard.map(maps.GRANTS).add([(cgroup_id("/exempt/job"), major(), 2)])
    guard.map(maps.LEASED).add([(cgroup_id("/exempt/job"),)])
    guard.map(maps.WATCHED).add([(cgroup_id("/watched"),)])
    guard.map(maps.EXEMPT_CGROUPS).add([(cgroup_id("/exempt"),)])
    guard.map(maps.EXEMPT_UIDS).add([(0,), (UIDS["condor"],)])
    guard.arm(Policy((DeviceRange(major(), 0, 253),), audit), found)


def denials():
    table = Guard(PINS, ROOT).map(maps.DENIALS)
    return {key: table.value(key) for key in table.keys()}


def opens_with_ids(real, filesystem):
    """As a scheduler does, which takes on a user's effective uid for a moment."""
    child = os.fork()
    if child == 0:
        os.setresuid(real, filesystem, 0)
        try:
            os.open("/dev/nvidia0", os.O_RDWR)
        except OSError as error:
            os._exit(error.errno)
        os._exit(0)
    return os.strerror(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


@pytest.fixture(params=[False, True], ids=["detected", "walk"])
def walk(request):
    return request.param


@pytest.fixture
def guarded(bare, walk):
    for path in ("/exempt/job", "/exempt/service", "/watched"):
        bare.cgroup(path)
    assert bare.opens(cgroup="/exempt/job") == ALL
    bare.call(arm, walk)
    return bare


def test_devices_outside_the_fence_and_mknod_are_allowed(guarded):
    assert guarded.opens() == set()
    guarded.sh("for name in nvidiactl nvidia-modeset zero; do : <>/dev/$name; done", user="alice")
    guarded.sh(f"mknod /run/copy c {guarded.call(major)} 0", cgroup="/exempt/job")


def test_a_block_device_with_the_same_numbers_is_not_fenced(guarded):
    guarded.sh(f"mknod -m 666 /run/block b {guarded.call(major)} 0")
    assert "No such device" in guarded.run("cat", "/run/block", user="alice").stderr


def test_a_grant_holds_at_any_depth_and_for_root_too(guarded):
    deep = guarded.cgroup("/exempt/job" + "/d" * 300)
    for cgroup in ("/exempt/job", "/exempt/job/d", deep):
        assert guarded.opens(cgroup=cgroup) == {2}
        assert guarded.opens(cgroup=cgroup, user=None) == {2}


def test_exempt_users_and_cgroups_open_all(guarded):
    assert guarded.opens(user=None) == ALL
    assert guarded.opens(user="condor") == ALL
    assert guarded.opens(cgroup="/exempt/service") == ALL


def test_real_and_filesystem_uid_must_both_be_exempt(guarded):
    assert guarded.call(opens_with_ids, 0, UIDS["condor"]) == "Success"
    assert guarded.call(opens_with_ids, 0, UIDS["alice"]) == "Operation not permitted"
    assert guarded.call(opens_with_ids, UIDS["alice"], 0) == "Operation not permitted"


def test_root_of_a_user_namespace_is_not_root(guarded):
    assert opened(guarded.output("unshare", "--map-root-user", PROBE, user="alice")) == [set()]


def test_a_cgroup_made_again_under_the_same_name_has_no_grant(guarded):
    guarded.sh(f"cd {ROOT}; rmdir exempt/*/ exempt; mkdir -p exempt/job")
    assert guarded.opens(cgroup="/exempt/job") == set()


def test_denials_are_counted_per_cgroup_uid_and_device(guarded):
    guarded.opens(*["/dev/nvidia0"] * 25, "/dev/nvidia1", "/dev/nvidia2", cgroup="/exempt/job")
    job, gpu_major = guarded.call(cgroup_id, "/exempt/job"), guarded.call(major)
    assert guarded.call(denials) == {
        (job, gpu_major, 0, UIDS["alice"]): 25,
        (job, gpu_major, 1, UIDS["alice"]): 1,
    }


def test_a_watched_lease_is_counted_and_allowed(guarded):
    assert guarded.opens(cgroup="/watched") == ALL
    assert len(guarded.call(denials)) == len(ALL)


def test_audit_mode_counts_and_allows_except_in_an_enforced_lease(guarded, walk):
    guarded.call(arm, walk, audit=True)
    assert guarded.opens() == ALL
    assert len(guarded.call(denials)) == len(ALL)
    assert guarded.opens(cgroup="/exempt/job") == {2}


UNKNOWN_HELPER = dataclasses.replace(call(Helper.GET_CURRENT_TASK), immediate=9999)


def test_the_walk_is_chosen_when_the_trial_of_the_helper_fails(monkeypatch):
    monkeypatch.setattr(features, "_ANCESTOR_HELPER_TRIAL", [UNKNOWN_HELPER])
    assert features.detect().walk == features.CgroupOffsets.read(Btf.of_kernel())


def test_a_kernel_that_forbids_reads_needs_the_helper(monkeypatch):
    monkeypatch.setattr(features, "_KERNEL_READ_TRIAL", [UNKNOWN_HELPER])
    monkeypatch.setattr(features, "_ANCESTOR_HELPER_TRIAL", [])
    found = features.detect()
    assert found.credentials is None and "lockdown" in found.unreadable_because

    monkeypatch.setattr(features, "_ANCESTOR_HELPER_TRIAL", [UNKNOWN_HELPER])
    with pytest.raises(BpfError, match=r"no ancestor cgroup helper.*lockdown"):
        features.detect()


def test_a_failed_load_quotes_the_verifier():
    uninitialised = move(Register.R0, Register.R5)
    with pytest.raises(BpfError, match="verifier: R5 !read_ok"):
        syscalls.program_load("bad", assemble([uninitialised, leave()], {}))
