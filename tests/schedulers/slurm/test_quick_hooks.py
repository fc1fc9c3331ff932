"""The usual job starts no Python, and any other gets the full hook."""

import pytest

from gpufence_hooks.slurm import FULL_HOOK
from support.cluster import SHARED
from support.node import BIN, GPUFENCE

CALLS = f"{SHARED}/full-hooks"


@pytest.fixture
def full_hooks(cluster):
    """Gives the name of each hook that has gone on in Python."""
    program, text = f"{BIN}/{FULL_HOOK}", cluster.read(f"{BIN}/{FULL_HOOK}")
    first, _, rest = text.partition("\n")
    noting = f"import sys; print(sys.argv[1], file=open({CALLS!r}, 'a'), flush=True)"
    cluster.write(CALLS, "")
    cluster.write(program, f"{first}\n{noting}\n{rest}", 0o755)
    yield lambda: cluster.read(CALLS).split()
    cluster.write(program, text, 0o755)


def test_a_job_without_gpus_needs_python_only_for_a_script_of_the_sites(cluster, full_hooks):
    cluster.set_up().launch()
    assert cluster.submit("$report").finished().reports == [(set(), "unset")]
    cluster.await_idle()
    assert full_hooks() == []

    script = cluster.script("epilog", f"touch {SHARED}/epilog-ran")
    cluster.write(f"{SHARED}/more.conf", f"#gpufence-chain Epilog={script}\n")
    cluster.append(f"Include {SHARED}/more.conf")
    cluster.submit("true").finished()
    cluster.await_idle()
    assert full_hooks() == ["epilog"] and cluster.exists(f"{SHARED}/epilog-ran")


def test_the_full_hook_takes_over_a_refusal_without_asking_again(cluster, n1, full_hooks):
    cluster.set_up().launch()
    n1.output(GPUFENCE, "grant", "--cgroup", n1.cgroup("/mine"), "--gpus=0,1,2,3", "--name=mine")
    job = cluster.submit("$report", "--gres=gpu:1")
    assert "still owns it" in n1.await_drain() and full_hooks()[0] == "prolog"
    assert [each["event"] for each in n1.log("--job", job.id)].count("refusal") == 1
