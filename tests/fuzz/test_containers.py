"""The engines' files, a site's cgroup parent, and the Docker wrapper's handling of arguments."""

import json
import os
import subprocess
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufence.errors import RefusedError
from gpufence.model import ProcessId
from gpufence.node import engines
from gpufence.schedulers.htcondor import docker
from support.node import TESTS

from .damage import damaged, damaged_json, promptly, write
from .test_wrapper import SANITIZERS

ID = "ab" * 32
RECORDS = st.sampled_from(
    [
        {"ID": ID, "Name": "/monitor", "Config": {"Image": "lab:5000/monitor:3@sha256:00"}},
        [{"id": ID, "names": ["monitor"], "metadata": '{"image-name": "lab:5000/monitor:3"}'}],
    ]
)
EXTRA_ARGUMENTS = st.sampled_from(
    ["--read-only --cgroup-parent=/site/jobs", "\"--cgroup-parent 'site-jobs.slice' -e 'A=b c'\""]
)
# Prints what is left of the words after the first, once that has replaced its like.
DRIVER = """
#include <stdio.h>
#include "options.h"
int main(int argc, char **argv)
{
	remove_replaced(argv + 2, argv[1]);
	for (char **word = argv + 2; *word != NULL; word++)
		printf("%s%c", *word, 0);
}
"""
WORDS = st.text(st.characters(codec="ascii", min_codepoint=1), max_size=8) | st.sampled_from(
    ["-e", "--env", "A=1", "-eA=1", "--env=A=1", "--cgroup-parent", "--rm", "--", "-", "-it"]
)
KEPT = [["-e", "AB=1"], ["--env=B=A=1"], ["--rm"], ["-it"], ["--name", "A=1"], ["-e", "B=-e A=1"]]
REPLACED = [["-e", "A=1"], ["-e", "A"], ["--env", "A=-e"], ["--env=A=1"], ["-eA=1"]]


def read(scratch, text):
    path = write(scratch / "containers" / ID / "config.v2.json", text)
    with mock.patch.object(engines, "docker_setting", return_value=[str(scratch)]):
        found = [each for each in engines.Engines().containers() if each.id == ID]
    path.unlink()
    return [(each.entry, each.repository) for each in found]


@given(RECORDS)
def test_both_engines_files_are_read(scratch, record):
    assert read(scratch, json.dumps(record)) == [("monitor", "lab:5000/monitor")]


@given(damaged(RECORDS.map(json.dumps)) | damaged_json(RECORDS).map(json.dumps))
def test_a_damaged_file_gives_names_or_nothing(scratch, text):
    with promptly():
        assert all(isinstance(entry, str) for entry, _ in read(scratch, text))


def parent(driver, extra, of_dockerd=()):
    with mock.patch.object(engines, "docker_setting", return_value=list(of_dockerd)):
        return docker.parent_for(ProcessId(77, 1), "slot1.a-b", driver, extra)


@pytest.mark.parametrize(
    ("driver", "extra", "of_dockerd", "above"),
    [
        ("cgroupfs", "", [], "/docker/"),
        ("cgroupfs", "", ["/all"], "/all/"),
        ("cgroupfs", "--cgroup-parent /a --cgroup-parent=/b/", ["/all"], "/b/"),
        ("cgroupfs", "--cgroup-parent=/", [], "/"),
        ("systemd", "", [], "/system.slice/system-"),
        ("systemd", "--cgroup-parent=a-b.slice", ["c.slice"], "/a.slice/a-b.slice/a-b-"),
        ("systemd", "--cgroup-parent=-.slice", [], "/"),
    ],
)
def test_the_jobs_cgroup_is_below_the_sites(driver, extra, of_dockerd, above):
    suffix = ".slice" * (driver == "systemd")
    assert parent(driver, extra, of_dockerd).path == f"{above}gpufence_slot1_a_b_PID77{suffix}"


@given(st.sampled_from(docker.DRIVERS), damaged(EXTRA_ARGUMENTS))
def test_any_parent_is_ours_and_one_word(driver, extra):
    with promptly(RefusedError):
        found = parent(driver, extra)
        assert docker.is_ours(found.path) and found.option.split() == [found.option]


@pytest.fixture(scope="module")
def replace_a(scratch):
    folder, program = TESTS.parent / "hooks/htcondor/docker", scratch / "options"
    sources = (write(scratch / "driver.c", DRIVER), folder / "options.c")
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, *SANITIZERS, f"-I{folder}", "-o", program, *sources], check=True)

    def run(words):
        command, environment = [program, "--env=A=2", *words], {"ASAN_OPTIONS": "detect_leaks=0"}
        return subprocess.check_output(command, env=environment).decode().split("\0")[:-1]

    return run


@given(st.lists(st.sampled_from(KEPT + REPLACED), max_size=6), st.lists(WORDS, max_size=6))
def test_only_the_same_variable_goes_and_the_jobs_own_words_stay(replace_a, options, command):
    given_words = [word for each in options for word in each]
    kept = [word for each in options if each in KEPT for word in each]
    assert replace_a([*given_words, "image", *command]) == [*kept, "image", *command]


@given(st.lists(WORDS, max_size=8))
def test_any_words_keep_their_order(replace_a, words):
    rest = iter(words)
    assert all(word in rest for word in replace_a(words))
