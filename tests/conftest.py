import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support", "fuzz.damage")

from support.node import ALL, Node  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# For a long run by hand, on other inputs each time.
if examples := os.environ.get("FUZZ_EXAMPLES"):
    settings.register_profile(
        "random",
        max_examples=int(examples),
        derandomize=False,
        deadline=None,
        database=None,
        print_blob=True,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("random")


@pytest.fixture
def bare():
    """A node with no guard, on which a user has just opened every GPU."""
    with Node() as node:
        assert node.opens() == ALL
        yield node


@pytest.fixture
def node(bare):
    """The same node, with its daemon started."""
    bare.start_daemon()
    return bare


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report(collector):
    """A module that defines no test would pass unseen."""
    report = (yield).get_result()
    if isinstance(collector, pytest.Module) and report.passed and not report.result:
        report.outcome, report.longrepr = "failed", f"{collector.nodeid} defines no test"
