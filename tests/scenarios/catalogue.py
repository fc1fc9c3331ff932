"""The table's rows and columns, and how a column is filled."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from . import access, handover
from .htcondor import HTCondor
from .outcomes import NOT_APPLICABLE, of_race
from .slurm import Slurm


class SetUp(NamedTuple):
    scheduler: type
    fenced: bool = False

    @property
    def title(self):
        return self.scheduler.name + (" with gpufence" if self.fenced else " alone")


class Scenario(NamedTuple):
    title: str
    attempt: Callable
    race_on: SetUp | None = None  # where nothing but timing decides the outcome
    faulty: bool = False
    needs_docker_jobs: bool = False


SET_UPS = [SetUp(scheduler, fenced) for scheduler in (HTCondor, Slurm) for fenced in (False, True)]

SCENARIOS = [
    Scenario("A job clears its environment and opens another job's GPU", access.another_jobs_gpu),
    Scenario("A job that asked for no GPU opens one", access.no_gpu_asked_for),
    Scenario("A job opens a GPU that the scheduler does not list", access.omitted_gpu),
    Scenario("A job opens the render node of another job's GPU", access.render_node),
    Scenario("A job names another job's GPU as its input", access.gpu_as_input),
    Scenario("A user outside any job opens a job's GPU", access.user_outside),
    Scenario("Root outside any job opens a job's GPU", access.root_outside),
    Scenario("A root container outside any job opens a job's GPU", access.root_container),
    Scenario("A Docker job is given every device", access.docker_job, needs_docker_jobs=True),
    Scenario("A cancelled job leaves a daemon on its GPU", handover.daemon_after_cancel),
    Scenario("A preempted job ignores SIGTERM", handover.preemption, race_on=SetUp(HTCondor)),
    Scenario("A preempted job is given time to checkpoint", handover.preemption_with_grace),
    Scenario("A job's starter or slurmstepd is killed", handover.daemon_after_crash),
    Scenario(
        "A Docker job's starter is killed", handover.container_after_crash, needs_docker_jobs=True
    ),
    Scenario("A job passes its GPU's descriptor out, and ends", handover.descriptor_passed_out),
    Scenario("A job leaves a process that will not die", handover.unkillable_process),
    Scenario("A fault gives one GPU to two jobs", handover.one_gpu_for_two_jobs, faulty=True),
]


def run(set_up, tries):
    """Returns the scheduler's version, and a cell by each title. A race is run `tries` times."""

    def attempt(site, scenario):
        outcome = scenario.attempt(site)
        site.clear()
        return outcome

    cells = {}
    for faulty, scenarios in itertools.groupby(SCENARIOS, lambda each: each.faulty):
        with set_up.scheduler(set_up.fenced, faulty) as site:
            for scenario in scenarios:
                if scenario.needs_docker_jobs and not site.runs_docker_jobs:
                    cell = NOT_APPLICABLE
                elif scenario.race_on == set_up:
                    cell = of_race([attempt(site, scenario) for _ in range(tries)])
                else:
                    cell = attempt(site, scenario)
                print(f"{set_up.title}: {scenario.title}: {cell}")
                cells[scenario.title] = cell
    return site.version, cells
