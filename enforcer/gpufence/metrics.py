"""The node's state for Prometheus."""

import contextlib
from collections import Counter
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
from .findings import Outcome
from .model import Miss, State
from .protocol import Reply
from .verify import guard_state
from .version import VERSION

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
# Each label of a lease, and its key in the status. Not `job`, which Prometheus gives to the scrape.
_LEASE_LABELS = {
    "lease": "name",
    "user": "user",
    "submitter": "submitter",
    "group": "group",
    "global_id": "global_id",
    "alias": "alias",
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
    is_ready = mode != modes.ENFORCE or bool(status and _can_lease(status))
    found += [family, _gauge("ready", "Whether gpufence lets GPU jobs start.", is_ready)]
    found.append(_info(status))
    return [*found, *_state(status), *_totals(status["totals"])] if status else found


def of_doctor(diagnosis: Outcome) -> list[Metric]:
    """Counts by kind. Messages stay out, because they name processes and change at each run."""
    meaning = "Checks that gpufence doctor could not make."
    found = [_gauge("doctor_unchecked", meaning, len(diagnosis.unchecked))]
    for name, listed in (("findings", diagnosis.findings), ("notes", diagnosis.notes)):
        meaning = f"The {name} of gpufence doctor."
        family = GaugeMetricFamily(f"gpufence_doctor_{name}", meaning, labels=["kind"])
        for kind, count in sorted(Counter(each.kind for each in listed).items()):
            family.add_metric([kind], count)
        found.append(family)
    return found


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


def _label(text: str | None) -> str:
    return printable(text or "")


def _can_lease(status: Reply) -> bool:
    """A GPU that is merely busy counts, since it comes free by itself."""
    # A daemon from before an upgrade does not say whether it is ready.
    return status.get("ready", True) and any(
        not gpu["problem"] and gpu["state"] != State.QUARANTINED.value for gpu in status["gpus"]
    )


def _info(status: Reply | None) -> Metric:
    labels = {
        "version": VERSION,
        "daemon_version": status.get("daemon_version", "unknown") if status else None,
        "node": status.get("node") if status else None,
    }
    meaning = "The versions of the command and of the running daemon, and the node's name."
    family = GaugeMetricFamily("gpufence_info", meaning, labels=list(labels))
    family.add_metric([_label(each) for each in labels.values()], 1)
    return family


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
    leases = GaugeMetricFamily("gpufence_gpu_lease", "Who has it.", labels=[*names, *_LEASE_LABELS])
    for gpu in status["gpus"]:
        index = "" if gpu["index"] is None else str(gpu["index"])
        for state in State:
            states.add_metric([index, gpu["id"], state.value], gpu["state"] == state.value)
        usable.add_metric([index, gpu["id"]], not gpu["problem"])
        for lease in (each for each in status["leases"] if gpu["id"] in each["gpus"]):
            labels = (_label(lease.get(key)) for key in _LEASE_LABELS.values())
            leases.add_metric([index, gpu["id"], *labels], 1)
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
