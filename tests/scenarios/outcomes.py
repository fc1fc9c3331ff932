"""The words in the table's cells. docs/comparison.md defines them."""

DENIED, OPENS = "denied", "OPENS"
CLEAN, HELD_BACK, OVERLAPS = "clean", "held back", "OVERLAPS"
NOT_APPLICABLE = "n/a"
_ISOLATED = (DENIED, CLEAN, HELD_BACK)
_RACE = " (a race: "


def is_isolated(cell):
    return cell.startswith(_ISOLATED)


def of_race(outcomes):
    """The worst that happened, and how often."""
    worst = min(outcomes, key=is_isolated)
    return f"{worst}{_RACE}{outcomes.count(worst)} of {len(outcomes)})"


def without_luck(cell):
    """What every run must agree on."""
    return "a race" if _RACE in cell else cell
