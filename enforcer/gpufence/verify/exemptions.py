"""The exemptions that a configuration would put into force, and whom they cover."""

from collections.abc import Collection

from .. import schedulers
from ..config import Config
from ..fence.rules import Exemptions, Opener
from ..node import containers, exemptions
from ..node.cgroups import Hierarchy
from ..node.engines import Container, Engines


def as_configured(config: Config, hierarchy: Hierarchy) -> Exemptions:
    cgroups = exemptions.existing_cgroups(hierarchy, config.exempt_cgroups)
    known = exemptible_containers(hierarchy) if config.exempt_containers else []
    return Exemptions(
        frozenset(exemptions.existing_users(config.exempt_users).values()),
        frozenset(cgroup.id for cgroup in cgroups),
        frozenset(each.id for each in known if each.is_among(config.exempt_containers)),
        frozenset(cgroup.id for cgroup in containers.around_us(hierarchy)),
        stop_at_containers=not config.exempt_users_in_containers,
    )


def exemptible_containers(hierarchy: Hierarchy) -> list[Container]:
    """Lists the engines' containers, without the schedulers' jobs."""
    all_jobs = schedulers.all_jobs(hierarchy).values()
    found = Engines().containers()
    return [each for each in found if not any(jobs.runs_container(each.name) for jobs in all_jobs)]


def opener(hierarchy: Hierarchy, path: str, uids: Collection[int], in_container: bool) -> Opener:
    """Describes a process in that cgroup, as the guard sees it."""
    ids = [cgroup.id for cgroup in hierarchy.down_to(path)]
    in_container = in_container or bool(containers.ids_in(path))
    return Opener(ids, uids, in_container, containers.genuine_ids_in(hierarchy, path))
