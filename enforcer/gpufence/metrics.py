"""The node's state for Prometheus."""

import contextlib
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from gpufence_hooks import modes

from . import client, protocol, store
from .errors import DaemonDownError, printable
from .model import Miss, State
from .protocol import Reply
from .verify import guard_state

_COUNTERS = {
    "leases": "Leases granted.",
    "refusals": "Requests refused.",
    "kills": "Processes killed when their lease ended.",
    "quarantines": "Quarantines begun.",
    "lost_records": "Records that could not be written to the audit trail.",
}
_SUMMARIES = {
    "handover_seconds": ("handovers", "From a lease's end to the end of its teardown."),
    "wait_seconds": ("leases", "From a request to its lease."),
}


def collect() -> list[Metric]:
    """A daemon that is down is a value, and no error."""
    status = None
    with contextlib.suppress(DaemonDownError):
        status = client.ask(protocol.Status(), client.CHECK_SECONDS)
    found: list[Metric] = [_gauge("daemon_up", "Whether the daemon answers.", bool(status))]
    if status or (state := guard_state()):
        is_armed = status["armed"] if status else state == "armed"
        found.append(_gauge("guard_armed", "Whether the guard is attached.", is_armed))
    mode = status["mode"] if status and not store.is_disarmed() else modes.current()
    family = GaugeMetricFamily("gpufence_mode", "1 for the mode in force.", labels=["mode"])
    for each in reversed(modes.MILDEST_FIRST):
        family.add_metric([each], each == mode)
    found.append(family)
    return [*found, *_state(status), *_totals(status["totals"])] if status else found


def as_text(metrics: list[Metric]) -> str:
    class Collected(Collector):
        """Hands prometheus_client the metrics that we already have."""

        def collect(self) -> list[Metric]:
            return metrics

    registry = CollectorRegistry()
    registry.register(Collected())
    return generate_latest(registry).decode()


def as_json(metrics: list[Metric]) -> Reply:
    samples = (sample for metric in metrics for sample in metric.samples)
    return {"metrics": [{"name": s.name, "labels": s.labels, "value": +s.value} for s in samples]}


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"gpufence_{name}", meaning, value)


def _state(status: Reply) -> Iterator[Metric]:
    yield _gauge("warnings", "Warnings in gpufence status.", len(status["warnings"]))
    meaning = "Whether the configuration has a fault, so that the last good settings are in force."
    yield _gauge("bad_configuration", meaning, status["bad_configuration"])
    yield _gauge("waiting_requests", "Requests that wait for GPUs.", len(status["waiting"]))
    watched = sum(not lease["enforced"] for lease in status["leases"])
    yield _gauge("watched_leases", "Leases that are only watched.", watched)

    names = ["gpu", "uuid"]
    states = GaugeMetricFamily("gpufence_gpu_state", "1 for its state.", labels=[*names, "state"])
    usable = GaugeMetricFamily("gpufence_gpu_usable", "Whether it can be leased.", labels=names)
    # Not `job`, which Prometheus gives to the scrape.
    leases = GaugeMetricFamily(
        "gpufence_gpu_lease", "Who has it.", labels=[*names, "lease", "user"]
    )
    for gpu in status["gpus"]:
        index = "" if gpu["index"] is None else str(gpu["index"])
        for state in State:
            states.add_metric([index, gpu["id"], state.value], gpu["state"] == state.value)
        usable.add_metric([index, gpu["id"]], not gpu["problem"])
        for lease in (each for each in status["leases"] if gpu["id"] in each["gpus"]):
            leases.add_metric(
                [index, gpu["id"], *map(printable, (lease["name"], lease["user"]))], 1
            )
    yield from (states, usable, leases)


def _totals(totals: dict[str, float]) -> Iterator[Metric]:
    for name, meaning in _COUNTERS.items():
        yield CounterMetricFamily(f"gpufence_{name}", meaning, totals.get(name, 0))
    meaning = "Opens that the guard denied, or in audit mode would have."
    denials = CounterMetricFamily("gpufence_denials", meaning, labels=["where"])
    for where in ("in_jobs", "outside_jobs"):
        denials.add_metric([where], totals.get(f"denials_{where}", 0))
    yield denials
    meaning = "Jobs that the daemon found without a lease for all of their GPUs."
    missed = CounterMetricFamily("gpufence_missed_jobs", meaning, labels=["cause"])
    for miss in Miss:
        missed.add_metric([miss.value], totals.get(f"missed_jobs_{miss.value}", 0))
    yield missed
    for name, (count, meaning) in _SUMMARIES.items():
        amounts = int(totals.get(count, 0)), totals.get(name, 0)
        yield SummaryMetricFamily(f"gpufence_{name}", meaning, *amounts)
