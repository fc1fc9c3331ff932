"""`doctor`, and the findings that `verify` shows in the same way."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from ...findings import Finding, Outcome
from . import cell, console

if TYPE_CHECKING:
    from ...doctor import Diagnosis

_MODES = {"audit": "in AUDIT MODE", "off": "OFF", "disarmed": "DISARMED"}


def show_diagnosis(diagnosis: "Diagnosis") -> None:
    screen = console()
    if mode := _MODES.get(diagnosis.mode or ""):
        screen.print(f"This node is {mode}: it keeps nobody from any GPU.\n", style="bold yellow")
    for topic, seen in diagnosis.seen.items():
        screen.print(Text.assemble((f"{topic:12}", "bold"), cell(seen)))
    screen.print()
    show_findings(screen, diagnosis, diagnosis.notes)
    if not diagnosis.findings and not diagnosis.unchecked:
        screen.print("No finding.", style="green")


def show_findings(screen: Console, outcome: Outcome, notes: Sequence[Finding]) -> None:
    for each in (*outcome.findings, *notes):
        label, style = ("note", "yellow") if each.is_note else (each.kind, "bold red")
        screen.print(Text.assemble((f"{label}: ", style), cell(each.message)))
        for line in (each.fix or "").splitlines():
            screen.print(Text.assemble(("    fix: ", "dim"), cell(line)))
    for problem in outcome.unchecked if outcome.findings else ():
        screen.print(cell(f"not checked: {problem}", "yellow"))
