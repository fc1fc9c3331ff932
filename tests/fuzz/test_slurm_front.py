"""The quick reader of slurm.conf in C, which must never miss a script that the full one finds."""

import contextlib
import os
import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpufence_hooks.slurm import HOOKS, SlurmError
from gpufence_hooks.slurm.conf import Conf
from support.node import TESTS

from .damage import damaged, write
from .test_wrapper import SANITIZERS

DRIVER = """
#include "chain.h"
int main(int argc, char **argv) { return argc > 1 && may_chain(argv[1], "prolog") ? 0 : 3; }
"""
PLAIN = ["Prolog=/a", "# a comment", "#gpufence-chain TaskProlog=/b", "KillWait=9 \\\n", ""]
CHAINS = ["#gpufence-chain Prolog=/a", " #gpufence-chain\tPROLOG = b", "#gpufence-copy Epilog YQ=="]
INCLUDES = ["Include part.conf", " include\tpart.conf # why", "ClusterName=part\nInclude %c.conf"]


def texts(lines):
    ends = st.sampled_from(["\n", "\r\n"])
    return st.builds(str.join, ends, st.lists(st.sampled_from(lines), max_size=4))


@pytest.fixture(scope="module")
def may_chain(scratch):
    hooks, program = TESTS.parent / "hooks", scratch / "chain"
    sources = [write(scratch / "driver.c", DRIVER), hooks / "slurm/chain.c"]
    sources += hooks.glob("common/*.c")
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, *SANITIZERS, f"-I{hooks}/slurm", "-o", program, *sources], check=True)

    def run(text, part):
        write(scratch / "part.conf", part)
        command = [program, write(scratch / "slurm.conf", text)]
        status = subprocess.run(command, env={"ASAN_OPTIONS": "detect_leaks=0"}).returncode
        assert status in (0, 3)
        return status == 0

    return run


@given(texts(PLAIN + INCLUDES[:2]), texts(PLAIN))
def test_a_file_that_chains_no_prolog_needs_no_second_look(may_chain, text, part):
    assert not may_chain(text, part)


@given(
    st.one_of(*(f(texts(PLAIN + CHAINS + INCLUDES)) for f in (damaged, st.one_of))), texts(CHAINS)
)
@example("Inc\\\nlude part.conf", CHAINS[0])
@example("\xa0Include part.conf", CHAINS[0])
@example("#gpufence-chain\xa0Prolog=/a", "")
@example("Include slurm.conf", "")
def test_it_misses_no_script(scratch, may_chain, text, part):
    is_in_doubt = may_chain(text, part)
    with contextlib.suppress(SlurmError):
        conf = Conf(scratch / "slurm.conf")
        assert is_in_doubt or not (conf.chained("Prolog") or any(map(conf.copy_of, HOOKS)))
