"""Reads single settings from slurm.conf and cgroup.conf."""

import re
from collections.abc import Iterator
from pathlib import Path

from ..text import printable
from . import SlurmError

# A hook takes no arguments, so the site's own program is named in a comment. That way it travels
# with slurm.conf, also to configless nodes.
CHAIN_MARK = "#gpufence-chain"

_DEEPEST_INCLUDE = 16
_COMMENT = re.compile(r"(?<!\\)#.*")
_INCLUDE = re.compile(r"\s*include\s+(\S+)\s*", re.I)
_SETTING = re.compile(r'\b(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')


class Conf:
    def __init__(self, path: Path | None = None) -> None:
        """With no path, it is empty."""
        self._settings: list[tuple[str, str]] = []
        self._chained: dict[str, str] = {}
        if path:
            self._read(path, path.parent, _DEEPEST_INCLUDE)

    def all(self, key: str) -> list[str]:
        return [value for name, value in self._settings if name == key.lower()]

    def last(self, key: str, default: str = "") -> str:
        return [default, *self.all(key)][-1]

    def words(self, key: str) -> list[str]:
        return [word for word in self.last(key).split(",") if word]

    def is_on(self, key: str) -> bool:
        return self.last(key).lower() in ("yes", "true", "up", "1")

    def chained(self, key: str) -> str:
        return self._chained.get(key.lower(), "")

    def _read(self, path: Path, directory: Path, depth: int) -> None:
        if not depth:
            raise SlurmError(f"{printable(str(path))} includes itself")
        for line in _lines(path):
            if line.startswith(CHAIN_MARK):
                key, _, program = line.removeprefix(CHAIN_MARK).partition("=")
                self._chained[key.strip().lower()] = program.strip()
            elif include := _INCLUDE.fullmatch(line):
                name = include[1].replace("%c", self.last("ClusterName").lower())
                self._read(directory / name, directory, depth - 1)
            else:
                found = _SETTING.findall(line)
                self._settings += [(key.lower(), quoted or bare) for key, quoted, bare in found]


def _lines(path: Path) -> Iterator[str]:
    try:
        text = path.read_text(errors="surrogateescape")
    except (OSError, ValueError) as error:  # the second is for a NUL in the name
        cause = getattr(error, "strerror", error)
        raise SlurmError(f"cannot read {printable(str(path))}: {cause}") from error
    begun = ""
    for line in text.split("\n"):
        if line.lstrip().startswith(CHAIN_MARK):
            yield line.strip()
            continue
        begun += _COMMENT.sub("", line).replace("\\#", "#").rstrip()
        if begun.endswith("\\"):
            begun = begun[:-1]
        else:
            yield begun
            begun = ""
    yield begun  # the last line can end in a backslash
