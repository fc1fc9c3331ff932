"""The short way to lay a table out gives what rich's own does."""

import io

from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from rich.table import Table

from gpufence.cli.views import cell, table

WORDS = st.text("ab/\N{CJK UNIFIED IDEOGRAPH-4E2D}\x1b", max_size=20)


def printed(rows, width):
    screen = Console(file=io.StringIO(), width=width, soft_wrap=True)
    screen.print(rows)
    return screen.file.getvalue()


@given(st.lists(st.tuples(WORDS, WORDS, WORDS), max_size=4), st.integers(20, 200))
def test_both_ways_agree(rows, width):
    ours = table("Job", "User", "GPU 0\nnvidia2")
    for row in rows:
        ours.add_row(*map(cell, row))
    short = printed(ours, width)
    ours.__class__ = Table
    assert short == printed(ours, width)
