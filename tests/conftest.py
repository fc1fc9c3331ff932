import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

from support.node import ALL, Node  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
