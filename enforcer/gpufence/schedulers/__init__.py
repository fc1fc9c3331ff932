"""The registry of schedulers. Each folder here is one, and is imported only when it is needed.

A folder's __init__.py has three functions, one for each protocol in api.py: make_jobs(hierarchy),
make_hooks(jobs, daemon) and make_admin(). Nothing outside the folder needs to change for it.
"""

import importlib
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..node.cgroups import Hierarchy
    from .api import Admin, Hooks, Jobs
    from .services import Daemon


def names() -> list[str]:
    return sorted(file.parent.name for file in Path(__file__).parent.glob("*/__init__.py"))


def all_jobs(hierarchy: "Hierarchy") -> "dict[str, Jobs]":
    return {name: _folder(name).make_jobs(hierarchy) for name in names()}


def hooks(jobs: "Jobs", daemon: "Daemon") -> "Hooks":
    made: Hooks = _folder(jobs.name).make_hooks(jobs, daemon)
    return made


def admin(name: str) -> "Admin":
    made: Admin = _folder(name).make_admin()
    return made


def all_admins() -> "list[Admin]":
    return list(map(admin, names()))


def _folder(name: str) -> ModuleType:
    return importlib.import_module(f".{name}", __name__)
