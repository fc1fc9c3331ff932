"""Runs kernel tests in guests with Debian's 5.10 and 6.1. KERNEL_TESTS names others to run."""

import os
import shlex
import sys

import pytest

from support.guest import Guest
from support.node import TESTS

# What differs between kernels. Each takes about twenty times as long under emulation.
USUAL = """
    tests/kernel/test_containers.py::test_the_signs_of_a_container_in_brief
    tests/kernel/test_guard.py::test_a_grant_holds_at_any_depth_and_for_root_too[detected]
    tests/kernel/test_guard.py::test_real_and_filesystem_uid_must_both_be_exempt[detected]
    tests/kernel/test_guard.py::test_denials_are_counted_per_cgroup_uid_and_device[detected]
    tests/kernel/test_leases.py::test_release_revokes_and_kills_the_job_and_nobody_else
    tests/kernel/test_scan.py::test_both_scans_find_exactly_what_a_random_tree_holds[3-threads2]
    tests/kernel/test_scan.py::test_a_descriptor_that_is_in_no_table_is_found
    tests/kernel/test_scan.py::test_a_device_is_found_after_more_records_than_one_read_takes
    tests/kernel/test_verify.py::test_case_21_the_one_program_that_denies_is_named_with_its_cgroup
"""
CHOSEN = shlex.split(os.environ.get("KERNEL_TESTS", USUAL))
USES_THE_WALK = "from gpufence_bpf import features; print(features.detect().walk is not None)"
SCAN = "from gpufence.scan import kernel; it, how = kernel.choose(); print(how, it.can_pick_thread)"
SCANS = {"5.10": "a BPF iterator, and /proc for mappings False\n", "6.1": "BPF iterators True\n"}
DAY = 86400


@pytest.mark.slow
@pytest.mark.timeout(DAY if "KERNEL_TESTS" in os.environ else 1200)
@pytest.mark.parametrize("release", ["5.10", "6.1"])
def test_on(release):
    files = {"/srv/tests": TESTS, "/srv/pyproject.toml": TESTS.parent / "pyproject.toml"}
    with Guest(f"linux-{release}", emulated=True, files=files) as guest:
        assert guest.output("uname", "-r").startswith(f"{release}.")
        is_old = release == "5.10"
        assert guest.output(sys.executable, "-c", USES_THE_WALK) == f"{is_old}\n"
        assert guest.output(sys.executable, "-c", SCAN) == SCANS[release]
        assert guest.exists(f"/sys/fs/cgroup{guest.cgroup('/x')}/cgroup.kill") != is_old

        command = ("env", "--chdir=/srv", sys.executable, "-m", "pytest", "--timeout=3000", *CHOSEN)
        only_here = () if is_old else ("tests/vm/dma_buf.py",)
        result = guest.start(*command, *only_here, env={"SLOWNESS": "10"}).wait(DAY)
        print(result.stdout, result.stderr)
        assert result.returncode == 0
