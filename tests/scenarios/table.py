"""Results as Markdown, and back. They are cells by set-up's title, and then by scenario's."""

from .outcomes import NOT_APPLICABLE, is_isolated


def render(results):
    scenarios = next(iter(results.values()))
    rows = [[title, *(cells[title] for cells in results.values())] for title in scenarios]
    header, *lines = (f"| {' | '.join(row)} |" for row in [["Scenario", *results], *rows])
    return "\n".join([header, "|---" * (1 + len(results)) + "|", *lines])


def parse(page):
    table = page[page.index("| Scenario |") :].partition("\n\n")[0]
    header, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    return {
        title: {row[0]: row[column] for row in rows} for column, title in enumerate(header[1:], 1)
    }


def headline(results):
    def count(cells):
        tried = [cell for cell in cells.values() if cell != NOT_APPLICABLE]
        return f"{sum(map(is_isolated, tried))} of {len(tried)}"

    counts = (f"{title} {count(cells)}" for title, cells in results.items())
    return f"Scenarios isolated: {', '.join(counts)}."


def versions(by_scheduler):
    return f"Measured on {' and '.join(map(' '.join, by_scheduler.items()))}."
