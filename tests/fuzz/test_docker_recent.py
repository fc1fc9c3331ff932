"""The Docker wrapper's reader of the settings that the daemon passes on."""

import os
import subprocess
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufence import files
from gpufence.schedulers.htcondor.docker_client import Recent
from support.node import TESTS

from .damage import damaged, write
from .test_wrapper import SANITIZERS

DRIVER = """
#include <stdio.h>
#include "recent.h"
int main(int argc, char **argv)
{
    static struct recent it;
    if (argc > 1 && read_recent(argv[1], "7 a", &it))
        printf("%s|%s", it.client, it.driver);
}
"""
CLIENTS = st.text(min_size=1, max_size=50).filter(str.isprintable)


@pytest.fixture(scope="module")
def read(scratch):
    folder, program = TESTS.parent / "hooks/htcondor/docker", scratch / "recent"
    sources = [write(scratch / "driver.c", DRIVER), folder / "recent.c"]
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, *SANITIZERS, f"-I{folder}", "-o", program, *sources], check=True)

    def run(text):
        command = [program, write(scratch / "settings", text)]
        output = subprocess.check_output(command, env={"ASAN_OPTIONS": "detect_leaks=0"})
        return output.decode(errors="replace")

    return run


def reading(scratch, client="/bin/docker", age=1):
    changes = files.change_times([str(scratch / "recent"), str(scratch / "no such file")])
    return Recent("7 a", int(time.time()) - age, client, "systemd", "", changes)


@given(CLIENTS)
def test_it_reads_what_the_daemon_wrote(scratch, read, client):
    assert read(reading(scratch, client).for_wrapper()) == f"{client}|systemd"


def test_both_ends_agree_on_what_no_longer_holds(scratch, read):
    assert reading(scratch).holds_for("7 a")
    for stale in (
        reading(scratch, age=61),
        reading(scratch, age=-30),
        reading(scratch)._replace(starter="7 b"),
        reading(scratch)._replace(changes={str(scratch / "recent"): 0}),
        reading(scratch)._replace(changes={str(scratch / "no such file"): 5}),
    ):
        assert not stale.holds_for("7 a") and read(stale.for_wrapper()) == ""


@given(st.integers(0, 300))
def test_a_file_that_is_cut_short_says_nothing(scratch, read, length):
    assert read(reading(scratch).for_wrapper()[:-1][:length]) == ""


@given(damaged(st.just("7 a\n0 99999999999\n/bin/docker\nsystemd\n0 /no/such/file\nend\n")))
def test_a_damaged_file_gives_its_own_lines_or_nothing(read, text):
    client, _, driver = (found := read(text)).rpartition("|")
    assert not found or ("\n" not in client and len(driver) < 16)
