"""A few of the others again, on Debian's own kernel with every controller and nothing preloaded."""

from .test_jobs import test_a_narrowed_step_is_no_finding, test_two_users_open_exactly_their_gpus
from .test_lifecycle import test_nothing_outlives_a_killed_slurmstepd

__all__ = [
    "test_a_narrowed_step_is_no_finding",
    "test_nothing_outlives_a_killed_slurmstepd",
    "test_two_users_open_exactly_their_gpus",
]

EMULATED = True
