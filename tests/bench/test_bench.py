"""Each benchmark still runs, and passes its own controls. No figure is judged here."""

import importlib
import re

import pytest

from . import NAMES


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_measures(name):
    rows = list(importlib.import_module(f"bench.{name}").measure(0.01))
    assert rows and all(re.search(r"[1-9]", row.measured) for row in rows)
