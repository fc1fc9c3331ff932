"""The published table says what happens, and the README says what the table does."""

import pytest

from support.node import TESTS

from . import table
from .catalogue import SET_UPS, run
from .outcomes import without_luck

PAGE = TESTS.parent / "docs/comparison.md"
README = TESTS.parent / "README.md"


def comparable(cells):
    return {title: without_luck(cell) for title, cell in cells.items()}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("set_up", SET_UPS, ids=lambda each: each.title.replace(" ", "-"))
def test_a_column_is_what_happens(set_up):
    _, cells = run(set_up, tries=1)
    assert comparable(cells) == comparable(table.parse(PAGE.read_text())[set_up.title])


@pytest.mark.parametrize("page", [README, PAGE], ids=lambda each: each.name)
def test_the_headline_is_the_tables_count(page):
    published = table.parse(PAGE.read_text())
    assert list(published) == [each.title for each in SET_UPS]
    assert table.headline(published) in " ".join(page.read_text().split())
