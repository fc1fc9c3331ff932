"""`selftest`, for people."""

from itertools import groupby
from typing import TYPE_CHECKING

from rich.text import Text

from . import cell, console

if TYPE_CHECKING:
    from ...selftest import Report

_STYLES = {"confirmed": "green", "refuted": "bold red", "not checked": "yellow"}
_STAND_INS = "These GPUs are stand-ins on a simulated node: this shows nothing about a real driver."


def show(report: "Report") -> None:
    screen = console()
    outcomes = [each.outcome for each in report.results]
    tally = ", ".join(f"{outcomes.count(each)} {each}" for each in _STYLES if each in outcomes)
    advice = " Do not enforce, and report it with --json." * bool(report.refuted)
    screen.print(cell(f"Assumptions: {tally}.{advice}", "bold red" if report.refuted else "bold"))
    if report.has_stand_ins:
        screen.print(cell(_STAND_INS, "bold yellow"))
    for gpu, results in groupby(report.results, lambda each: each.gpu):
        screen.print(Text("\n") + cell(gpu or "The node", "bold"))
        for each in results:
            outcome = cell(f"  {each.outcome:13}", _STYLES[each.outcome])
            screen.print(outcome + cell(f"{each.text}: ") + cell(each.detail, "dim"))
