"""What import-linter cannot see."""

import ast
import re
from pathlib import Path

from support.node import TESTS

ROOT = TESTS.parent
SOURCES = [
    p for top in ("bpf", "enforcer", "hooks", "packaging") for p in (ROOT / top).rglob("*.py")
]
SCHEDULER = re.compile(r"condor|slurm|startd|starter", re.I)


def code_of(path):
    """Without comments and docstrings."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree)


def test_only_the_default_exemptions_name_a_scheduler_outside_its_folder():
    outside = [
        path for path in SOURCES if not {"htcondor", "slurm"} & {*path.relative_to(ROOT).parts}
    ]
    naming = [path.relative_to(ROOT) for path in outside if SCHEDULER.search(code_of(path))]
    assert naming == [Path("enforcer/gpufence/config.py")] and len(outside) > 100


def test_each_public_class_says_what_it_is_for():
    trees = (ast.parse(path.read_text()) for path in SOURCES)
    classes = [node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [c.name for c in classes if c.name[0] != "_" and not ast.get_docstring(c)] == []
    assert len(classes) > 100
