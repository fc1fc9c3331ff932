"""The dashboard's queries, put to a real Prometheus that scrapes a simulated node."""

import json
import re
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

import pytest

from support.node import GPUFENCE, UUIDS, Node
from support.packages import CHECKOUT

PROGRAMS = CHECKOUT / "build/prometheus/usr/bin"
DASHBOARD = json.loads((CHECKOUT / "packaging/grafana/gpufence-dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
QUERIES = [target["expr"] for panel in PANELS.values() for target in panel["targets"]]
EXPORTER, PROMETHEUS = "127.0.0.1:9100", "127.0.0.1:9090"  # the node's own loopback
CONFIGURATION = f"""
global: {{scrape_interval: 500ms, evaluation_interval: 500ms}}
rule_files: [{CHECKOUT}/packaging/prometheus/gpufence-alerts.yml]
scrape_configs: [{{job_name: node, static_configs: [{{targets: ["{EXPORTER}"]}}]}}]
"""


def ask(query: str) -> list[dict[str, Any]]:
    """Runs on the node. The answer is empty while Prometheus starts."""
    address = f"http://{PROMETHEUS}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
    try:
        with urllib.request.urlopen(address) as reply:
            return list(json.load(reply)["data"]["result"])
    except urllib.error.HTTPError as error:
        assert error.code == 503, f"{query}: {error.read().decode()}"
    except urllib.error.URLError:
        pass
    return []


def answer(node: Node, query: str, instance: str = ".*") -> list[dict[str, Any]]:
    return list(node.call(ask, query.replace("$instance", instance)))


def shown(node: Node, title: str, label: str = "") -> dict[str, float]:
    """The values of a panel's first query, by one label."""
    series = answer(node, PANELS[title]["targets"][0]["expr"])
    return {each["metric"].get(label, ""): float(each["value"][1]) for each in series}


def write_metrics(node: Node) -> None:
    node.log()  # has the daemon count the denials
    node.output(GPUFENCE, "metrics", "--output", "/run/text/gpufence.prom")


def start_prometheus(node: Node) -> None:
    node.sh("ip link set lo up; mkdir /run/text")
    node.write("/run/prometheus.yml", CONFIGURATION)
    node.start(
        PROGRAMS / "prometheus-node-exporter",
        f"--web.listen-address={EXPORTER}",
        *("--collector.disable-defaults", "--collector.textfile"),
        "--collector.textfile.directory=/run/text",
    )
    node.start(
        PROGRAMS / "prometheus",
        f"--web.listen-address={PROMETHEUS}",
        *("--config.file=/run/prometheus.yml", "--storage.tsdb.path=/run/prometheus"),
    )


@pytest.mark.slow
def test_prometheus_answers_every_query(node: Node) -> None:
    assert (PROGRAMS / "prometheus").exists(), "it is missing: run `make test-all`"
    start_prometheus(node)
    write_metrics(node)
    node.until(lambda: shown(node, "Not ready") == {"": 0}, "the first scrape", 90)
    assert shown(node, "Nodes that are not ready") == shown(node, "Leases") == {}

    node.opens("/dev/nvidia0")
    node.hold("/dev/nvidia2", cgroup=node.grant("gone", "0"))
    node.release("gone")
    node.grant("a", "0,1")
    for _ in range(3):
        assert node.gpufence("run", "--gpus", "1", "true").returncode != 0
    node.output(GPUFENCE, "quarantine", "3", "--reason", "ECC")
    node.sh("chmod 777 /etc/gpufence")
    node.output(GPUFENCE, "metrics", "--doctor", "--output", "/run/text/gpufence-doctor.prom")
    write_metrics(node)
    node.until(lambda: "GpufenceRefusesJobs" in shown(node, "Alerts", "alertname"), "an alert")
    states = {"free": 1, "leased": 2, "clearing": 0, "quarantined": 1}
    assert shown(node, "GPUs by state", "state") == states
    assert shown(node, "GPUs in quarantine", "uuid") == {UUIDS[3]: 1}
    assert shown(node, "GPUs by user, top 10", "user") == {"root": 2}
    assert shown(node, "Findings by kind", "kind")["open-configuration"] == 1
    # The alerts on stale files need node_exporter to name them so.
    for name in ("gpufence", "gpufence-doctor"):
        assert answer(node, f'node_textfile_mtime_seconds{{file=~".*{name}.prom"}}')

    # No node has leases and no daemon at once, so this one panel is answered afterwards.
    unanswered = [query for query in QUERIES if not answer(node, query)]
    assert unanswered == [PANELS["Nodes that are not ready"]["targets"][0]["expr"]]
    assert not [query for query in QUERIES if answer(node, query, instance="another")]
    [nodes] = (each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query")
    [(metric, label)] = re.findall(r"label_values\((\w+), (\w+)\)", nodes)
    assert [each["metric"][label] for each in answer(node, metric)] == [EXPORTER]

    node.stop_daemon()
    node.output(GPUFENCE, "metrics", "--output", "/run/text/gpufence.prom")
    node.until(lambda: shown(node, "Nodes that are not ready", "instance") == {EXPORTER: 0}, "it")
    assert shown(node, "Not ready") == shown(node, "Daemons down") == {"": 1}
    assert {panel["datasource"]["uid"] for panel in PANELS.values()} == {"${datasource}"}
