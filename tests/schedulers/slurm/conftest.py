import pytest

from support.cluster import VERSIONS, Cluster


def pytest_collection_modifyitems(items):
    for item in items:
        if "booted" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="module", params=VERSIONS)
def booted(request):
    """A module's HOSTS gives each node's number of GPUs."""
    hosts = getattr(request.module, "HOSTS", {"n1": 4})
    with Cluster(request.param, emulated=False, **hosts) as cluster:
        for host in cluster.hosts:
            files = host.sh("ls /dev/nvidia[0-9] /dev/dri/render* 2>/dev/null || :").split()
            assert bool(files) == bool(host.gpus)
            assert not files or len(host.opens(*files)) == len(files)
        yield cluster


@pytest.fixture
def cluster(booted):
    """Each node with GPUs has a daemon. Whatever the test does, it must leave no lease."""
    fenced = [host for host in booted.hosts if host.gpus]
    for host in fenced:
        if not (host.daemon and host.daemon.running):
            host.start_daemon()
    yield booted
    booted.print_logs()  # shown only if the test failed
    booted.stop()
    for host in fenced:
        if host.daemon.running:
            for name in (n for n, each in host.leases().items() if each["origin"] != "slurm"):
                host.gpufence("release", name)
            host.await_no_lease()
            for gpu in host.status()["gpus"]:  # so that one failure is not the next test's too
                if any(each["by_admin"] for each in gpu["quarantines"]):
                    host.gpufence("resume", gpu["id"])
        host.configure("")


@pytest.fixture
def n1(cluster):
    return cluster.hosts[0]
