"""Reads single settings from slurm.conf and cgroup.conf."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..text import printable
from . import SlurmError
from .slurmd import is_configless

# A hook takes no arguments, so the site's own program is named in a comment. That way it travels
# with slurm.conf, also to configless nodes.
CHAIN_MARK = "#gpufence-chain"
# Slurm sends configless nodes only the scripts that a real key names. So a chained script travels
# as a copy: each such comment has the key, and a line of base64.
COPY_MARK = "#gpufence-copy"

_DEEPEST_INCLUDE = 16
_COMMENT = re.compile(r"(?<!\\)#.*")
_INCLUDE = re.compile(r"\s*include\s+(\S+)\s*", re.I)
_SETTING = re.compile(r'\b(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')


class Conf:
    """The settings of one file, and of those that it includes."""

    def __init__(self, path: Path | None = None, texts: Mapping[Path, str] | None = None) -> None:
        """With no path, it is empty. `texts` stand in for what those files hold now."""
        self.files: list[Path] = []
        self.is_cache = path is not None and is_configless(path)
        self._directory = path.parent if path else Path()
        self._texts = texts or {}
        self._settings: list[tuple[str, str]] = []
        self._chained: dict[str, str] = {}
        self._copies: dict[str, list[str]] = {}
        if path:
            self._read(path, _DEEPEST_INCLUDE)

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

    def copy_of(self, key: str) -> str:
        """The chained script's text in base64, if it travels with this file."""
        return "".join(self._copies.get(key.lower(), ()))

    def locate(self, script: str) -> str:
        """Slurm looks for a script with a relative name beside slurm.conf."""
        return script and os.path.join(self._directory, script)

    def seconds(self, *keys: str) -> int | None:
        """The first of these time limits that is set."""
        values = (self.last(key) for key in keys)
        return next((int(v) for v in values if re.fullmatch("[0-9]{1,9}", v) and int(v)), None)

    def _read(self, path: Path, depth: int) -> None:
        if not depth:
            raise SlurmError(f"{printable(str(path))} includes itself")
        text = read_text(path) if not self._texts else self._text_of(path)
        self.files.append(path)
        for line in _lines(text):
            if line.startswith(CHAIN_MARK):
                key, _, program = line.removeprefix(CHAIN_MARK).partition("=")
                self._chained[key.strip().lower()] = program.strip()
                self._copies.pop(key.strip().lower(), None)
            elif line.startswith(COPY_MARK):
                key, _, piece = line.removeprefix(COPY_MARK).strip().partition(" ")
                self._copies.setdefault(key.lower(), []).append(piece)
            elif include := _INCLUDE.fullmatch(line):
                name = include[1].replace("%c", self.last("ClusterName").lower())
                self._read(self._directory / name, depth - 1)
            else:
                found = _SETTING.findall(line)
                self._settings += [(key.lower(), quoted or bare) for key, quoted, bare in found]

    def _text_of(self, path: Path) -> str:
        given = self._texts.get(path.resolve())
        return read_text(path) if given is None else given


def read_text(path: Path) -> str:
    """Byte for byte, so that it can be written back."""
    try:
        return path.read_bytes().decode(errors="surrogateescape")
    except (OSError, ValueError) as error:  # the second is for a NUL in the name
        cause = getattr(error, "strerror", error)
        raise SlurmError(f"cannot read {printable(str(path))}: {cause}") from error


def _lines(text: str) -> Iterator[str]:
    begun = ""
    for line in text.split("\n"):
        if line.lstrip().startswith((CHAIN_MARK, COPY_MARK)):
            yield line.strip()
            continue
        begun += _COMMENT.sub("", line).replace("\\#", "#").rstrip()
        if begun.endswith("\\"):
            begun = begun[:-1]
        else:
            yield begun
            begun = ""
    yield begun  # the last line can end in a backslash
