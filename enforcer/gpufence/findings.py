"""What `verify` and `doctor` report."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong, or worth knowing."""

    kind: str
    message: str
    fix: str | None = None
    is_note: bool = False  # it leaves the exit code alone


def note(kind: str, message: str, fix: str | None = None) -> Finding:
    return Finding(kind, message, fix, is_note=True)


@dataclass
class Outcome:
    """All that a check found, and what it could not look at."""

    found: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    @property
    def findings(self) -> list[Finding]:
        return [each for each in dict.fromkeys(self.found) if not each.is_note]

    @property
    def notes(self) -> list[Finding]:
        return [each for each in dict.fromkeys(self.found) if each.is_note]

    def as_json(self) -> dict[str, Any]:
        def listed(found: list[Finding]) -> list[dict[str, str]]:
            fields = (asdict(each).items() for each in found)
            return [{key: text for key, text in each if isinstance(text, str)} for each in fields]

        return {
            "ok": not self.findings and not self.unchecked,
            "findings": listed(self.findings),
            "notes": listed(self.notes),
            "unchecked": self.unchecked,
        }


def some(names: list[str], most: int = 8) -> str:
    """Lists the first few names, and counts the rest."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
