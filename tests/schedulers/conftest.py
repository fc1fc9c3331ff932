import pytest

from support.pool import VERSIONS, Pool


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
