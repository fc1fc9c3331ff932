"""A few of Slurm's tests again, on Debian's kernel, with every controller and no preload."""

import pytest

from schedulers.slurm import test_jobs, test_lifecycle
from support.cluster import VERSIONS, Cluster

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize("version", VERSIONS)
def test_fence_and_teardown(version):
    with Cluster(version, emulated=True, n1=4) as cluster:
        [n1] = cluster.hosts
        assert len(n1.opens()) == 4
        n1.start_daemon()
        test_jobs.test_two_users_open_exactly_their_gpus(cluster, n1, constrain="yes")
        test_lifecycle.test_nothing_outlives_a_killed_slurmstepd(cluster, n1)
