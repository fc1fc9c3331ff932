"""Each alert firing and staying quiet, under promtool."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from support.packages import CHECKOUT

PROMTOOL = CHECKOUT / "build/promtool/usr/bin/promtool"
ALERTS = CHECKOUT / "packaging/prometheus/gpufence-alerts.yml"

OFF = {'gpufence_mode{mode="off"}': "1"}
NOT_OFF = {'gpufence_mode{mode="off"}': "0"}
FINDING = 'gpufence_doctor_findings{kind="no-hook"}'
MISSED = 'gpufence_missed_jobs_total{cause="skipped_hook"}'
QUARANTINED = 'gpufence_gpu_state{state="quarantined"}'


def info(version: str, daemon: str) -> dict[str, str]:
    return {f'gpufence_info{{version="{version}",daemon_version="{daemon}"}}': "1"}


def written(file: str, times: str) -> dict[str, str]:
    return {f'node_textfile_mtime_seconds{{file="/text/{file}.prom"}}': times}


# For each alert: the minute at which to look, a node on which it fires, and nodes on which it does
# not. A lone value holds throughout, and any other is in promtool's notation, a step a minute.
CASES: dict[str, tuple[int, dict[str, str], list[dict[str, str]]]] = {
    "GuardMissing": (
        3,
        {"gpufence_guard_armed": "0"} | NOT_OFF,
        [{"gpufence_guard_armed": "1"}, {"gpufence_guard_armed": "0"} | OFF],
    ),
    "DaemonDown": (
        6,
        {"gpufence_daemon_up": "0"} | NOT_OFF,
        [{"gpufence_daemon_up": "1x4 0x2"}, {"gpufence_daemon_up": "0"} | OFF],
    ),
    "NotReady": (
        6,
        {"gpufence_ready": "0", "gpufence_daemon_up": "1"},
        [
            {"gpufence_ready": "1", "gpufence_daemon_up": "1"},
            {"gpufence_ready": "1x4 0x2", "gpufence_daemon_up": "1"},
            {"gpufence_ready": "0", "gpufence_daemon_up": "0"},
        ],
    ),
    "DoctorFinding": (
        100,
        {FINDING: "1"} | NOT_OFF,
        [
            {FINDING: "1"} | OFF,
            {FINDING: "_x30 1x70"},  # only one run has seen it
            {'gpufence_doctor_findings{kind="no-daemon"}': "1"},
            {'gpufence_doctor_notes{kind="audit-mode"}': "1"},
        ],
    ),
    "DoctorIncomplete": (
        100,
        {"gpufence_doctor_unchecked": "1"} | NOT_OFF,
        [{"gpufence_doctor_unchecked": "0"}, {"gpufence_doctor_unchecked": "1"} | OFF],
    ),
    "DaemonOutdated": (31, info("2", "1"), [info("1", "1"), info("2", "2"), info("2", "") | OFF]),
    "MixedVersions": (
        7 * 1440 + 1,
        info("1", "1") | info("2", "2"),
        [info("1", "1") | info("1", "")],
    ),
    "BadConfiguration": (
        6,
        {"gpufence_bad_configuration": "1"},
        [{"gpufence_bad_configuration": "0"}],
    ),
    "GpuQuarantined": (
        16,
        {QUARANTINED: "1"},
        [{QUARANTINED: "0", 'gpufence_gpu_state{state="free"}': "1"}, {QUARANTINED: "0x9 1x9"}],
    ),
    "RefusesJobs": (
        30,
        {"gpufence_refusals_total": "0x9 3x30"},
        [{"gpufence_refusals_total": "7x9 8x30"}],
    ),
    "JobsMissTheirHook": (90, {MISSED: "_x80 1x20"}, [{MISSED: "0"}, {MISSED: "0x9 1x90"}]),
    "StillAuditing": (
        14 * 1440 + 1,
        {'gpufence_mode{mode="audit"}': "1"},
        [{'gpufence_mode{mode="audit"}': "0"} | OFF],
    ),
    "LosesRecords": (
        20,
        {"gpufence_lost_records_total": "0x9 1x20"},
        [{"gpufence_lost_records_total": "5"}],
    ),
    "MetricsStale": (
        11,
        written("gpufence", "0"),
        [written("gpufence", "0+60x11") | written("gpufence-doctor", "0")],
    ),
    "DoctorStale": (
        215,
        written("gpufence-doctor", "0"),
        [written("gpufence-doctor", "0x69 4200x69 8400x80") | written("gpufence", "0")],
    ),
}


def test_every_alert_has_its_cases() -> None:
    assert set(re.findall(r"alert: Gpufence(\w+)", ALERTS.read_text())) == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_it_fires_only_when_it_should(name: str, tmp_path: Path) -> None:
    minute, firing, quiet = CASES[name]
    query = f'count(ALERTS{{alertname="Gpufence{name}", alertstate="firing"}})'

    def case(series: dict[str, str], fires: bool) -> dict[str, object]:
        inputs = [
            {
                "series": f'{metric}{{instance="n1",{labels or "}"}',
                "values": f"{values}x{minute}" if values.isdecimal() else values,
            }
            for selector, values in series.items()
            for metric, _, labels in [selector.partition("{")]
        ]
        expected = [{"labels": "{}", "value": 1}] if fires else []
        look = {"expr": query, "eval_time": f"{minute}m", "exp_samples": expected}
        return {
            "name": str(series),
            "interval": "1m",
            "input_series": inputs,
            "promql_expr_test": [look],
        }

    tests = [case(firing, True), *(case(each, False) for each in quiet)]
    # Days of evaluation take seconds, unless the steps are long.
    step = "1m" if minute < 1440 else "6h"
    file = tmp_path / "tests.json"
    document = {"rule_files": [str(ALERTS)], "evaluation_interval": step, "tests": tests}
    file.write_text(json.dumps(document))
    result = subprocess.run([PROMTOOL, "test", "rules", file], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
