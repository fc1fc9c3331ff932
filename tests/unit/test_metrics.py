"""The labels that metrics take from the daemon's status."""

from collections.abc import Mapping

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpufence import client, metrics, store


def labels_from(
    monkeypatch: pytest.MonkeyPatch, of_node: Mapping[str, str], of_lease: Mapping[str, str | None]
) -> dict[str, dict[str, str]]:
    """Each metric's labels, as a parser reads them back."""
    lease = {"name": "47.0", "user": "slot1", "gpus": ["GPU-a"], "enforced": True, **of_lease}
    gpu = {"index": 0, "id": "GPU-a", "state": "leased", "problem": None}
    status = {"mode": "enforce", "armed": True, "bad_configuration": False, "totals": {}}
    lists = {"warnings": [], "waiting": [], "gpus": [gpu], "leases": [lease]}
    monkeypatch.setattr(client, "ask", lambda *_: {**status, **lists, **of_node})
    monkeypatch.setattr(store, "is_disarmed", lambda: False)
    families = text_string_to_metric_families(metrics.as_text(metrics.collect()))
    return {sample.name: sample.labels for each in families for sample in each.samples}


def test_a_users_text_stays_text(monkeypatch: pytest.MonkeyPatch) -> None:
    lease = {"submitter": "alice@lab", "group": 'a",b="c\n\udcff', "global_id": "x", "alias": None}
    found = labels_from(monkeypatch, {"node": "n1", "daemon_version": "9"}, lease)
    assert found["gpufence_gpu_lease"] == {
        "gpu": "0",
        "uuid": "GPU-a",
        "lease": "47.0",
        "user": "slot1",
        "submitter": "alice@lab",
        "group": 'a",b="c\\n\\udcff',
        "global_id": "x",
        "alias": "",
    }
    assert found["gpufence_info"].items() >= {"node": "n1", "daemon_version": "9"}.items()


def test_a_daemon_from_before_an_upgrade(monkeypatch: pytest.MonkeyPatch) -> None:
    found = labels_from(monkeypatch, {}, {})
    assert found["gpufence_info"]["daemon_version"] == "unknown"
    assert found["gpufence_gpu_lease"]["submitter"] == ""
