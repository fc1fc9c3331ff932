from pathlib import Path

import pytest

from support.pool import VERSIONS, Pool


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Keeps the tests that share a pool or a cluster on one worker, and starts with the longest."""
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            chosen = item.callspec.params if hasattr(item, "callspec") else {}
            version = chosen.get("booted") or chosen.get("version")
            item.add_marker(pytest.mark.xdist_group(f"{item.path.stem}-{version}"))
    yield
    items.sort(key=lambda it: [it.path.parent.name != name for name in ("scenarios", "slurm")])


@pytest.fixture(scope="module", params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def shared_pool(version):
    with Pool(version) as pool:
        yield pool.start_fenced()


@pytest.fixture
def pool(shared_pool):
    """A fenced pool with one partitionable slot, an empty queue and no lease."""
    yield shared_pool
    shared_pool.print_logs()  # shown only if the test failed
    shared_pool.drain()
