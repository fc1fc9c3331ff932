"""Reads gpufence.toml."""

import difflib
import json
import os
import re
import stat
import sys
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import ConfigError
from .gpu import pci_address

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_SECONDS = 86400
MAX_EXEMPTIONS = 1024  # of each kind: the size of the guard's maps
IMAGE_PREFIX = "image:"  # in exempt_containers. No container's name has a colon.

_MOST_LOG_MEGABYTES = 4096
_MOST_BYTES = 1024 * 1024
_MOST_QUOTED = 200
_PASTED = ("Pi", "Pf", "Zs", "Zl", "Zp", "Cf")  # Unicode's quotes, spaces and invisible marks
# tomllib takes quadratic time and memory over the parts of a key.
_ENDLESS_KEY = re.compile(r"^(?:[^.=#,\n]*\.){1000}", re.M)
_USER_NAME = re.compile(r"(?!\d+$)[^\s,;:]+")
_CONTAINER = re.compile(rf"[A-Za-z0-9][\w.-]*|{IMAGE_PREFIX}[A-Za-z0-9][\w.:/@-]*", re.ASCII)


@dataclass(frozen=True)
class Config:
    """The settings. docs/configuration.md explains each."""

    mode: str = "enforce"
    # nvidia-persistenced runs as nvpd on Debian.
    exempt_users: tuple[str, ...] = ("root", "condor", "nvidia-persistenced", "nvpd", "nvidia-dcgm")
    exempt_cgroups: tuple[str, ...] = ()
    exempt_containers: tuple[str, ...] = ()
    exempt_users_in_containers: bool = False
    visible_devices: str = "index"
    grace_seconds: float = 30
    kill_seconds: float | None = None
    amd_gpus: tuple[str, ...] | str = "headless"
    log_megabytes: int = 128


def _is_seconds(value: object) -> bool:
    return (
        isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= MAX_SECONDS
    )


def _is_user(value: object) -> bool:
    # A missing user is no error, so a name that can never exist must not pass for one.
    return isinstance(value, str) and value.isprintable() and bool(_USER_NAME.fullmatch(value))


def _is_cgroup(value: object) -> bool:
    return (
        isinstance(value, str)
        and value.startswith("/")
        and value.isprintable()
        and ".." not in value.split("/")
        and not value.startswith("/sys/fs/cgroup")
    )


def _is_container(value: object) -> bool:
    return isinstance(value, str) and bool(_CONTAINER.fullmatch(value))


def _is_address(value: object) -> bool:
    return isinstance(value, str) and pci_address(value) is not None


def _list_of(is_valid: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda value: isinstance(value, list) and all(map(is_valid, value))


_SECONDS = (_is_seconds, f"a number of seconds from 0 to {MAX_SECONDS}")
_KEYS: dict[str, tuple[Callable[[object], bool], str]] = {
    "mode": (lambda value: value in ("enforce", "audit", "off"), '"enforce", "audit" or "off"'),
    "exempt_users": (_list_of(_is_user), 'a list of user names, such as ["root"]'),
    "exempt_cgroups": (
        _list_of(_is_cgroup),
        'a list of paths as in /proc/PID/cgroup, such as ["/user.slice"]',
    ),
    "exempt_containers": (
        _list_of(_is_container),
        f'a list of containers\' names or images, such as ["monitor", "{IMAGE_PREFIX}lab/monitor"]',
    ),
    "exempt_users_in_containers": (lambda value: isinstance(value, bool), "true or false"),
    "visible_devices": (lambda value: value in ("index", "uuid"), '"index" or "uuid"'),
    "amd_gpus": (
        lambda value: value == "headless" or _list_of(_is_address)(value),
        '"headless", or a list of PCI addresses, such as ["0000:c1:00.0"]',
    ),
    "log_megabytes": (
        lambda value: type(value) is int and 1 <= value <= _MOST_LOG_MEGABYTES,
        f"a whole number from 1 to {_MOST_LOG_MEGABYTES}",
    ),
    "handover.grace_seconds": _SECONDS,
    "handover.kill_seconds": _SECONDS,
}


def load(path: Path) -> Config:
    """Returns the defaults if there is no such file."""
    try:
        return from_table(_parse(_read(path).decode("utf-8-sig")))
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not path.is_symlink():
            return Config()
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from error
    except RecursionError as error:
        raise ConfigError(f"{path}: a value or a key is nested too deeply") from error
    except ValueError as error:  # from int() and repr()
        raise ConfigError(f"{path}: a number has too many digits") from error
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error


def as_table(config: Config) -> dict[str, Any]:
    """Returns the settings, nested as they are in the file."""
    table: dict[str, Any] = {}
    for key in _KEYS:
        section, _, name = key.rpartition(".")
        if (value := getattr(config, name)) is not None:
            (table.setdefault(section, {}) if section else table)[name] = value
    return table


def as_line(key: str, value: object) -> str:
    """Returns one setting as a line of the file."""
    if value is None:
        return f"{key} is not set"
    return f"{key} = {json.dumps(value, ensure_ascii=False)}"


def changes(old: Config, new: Config) -> list[str]:
    values = ((key, getattr(old, _last_part(key)), getattr(new, _last_part(key))) for key in _KEYS)
    return [as_line(key, after) for key, before, after in values if before != after]


def _read(path: Path) -> bytes:
    # Without the flag, opening a pipe would wait for a writer.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        os.set_blocking(file.fileno(), True)
        data = file.read(_MOST_BYTES + 1)
        if not data and stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
            raise ConfigError("it is a pipe, and nothing writes to it; use a file")
    if len(data) > _MOST_BYTES:
        raise ConfigError(f"it is larger than {_MOST_BYTES >> 20} MiB; is it the right file?")
    return data


def _parse(text: str) -> dict[str, Any]:
    if _ENDLESS_KEY.search(text):
        raise ConfigError("a key is nested too deeply")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(_explain(text, str(error))) from error


def _explain(text: str, complaint: str) -> str:
    """Adds the line to tomllib's complaint, and the cause where that is hard to see."""
    number = re.search(r"at line (\d+), column \d+\)$", complaint)
    line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip("\n").split("\n")[-1]
    # Word processors and web pages bring curly quotes, and spaces that are none.
    odd = (c for c in line.partition("#")[0] if unicodedata.category(c) in _PASTED and c != " ")
    if char := next(odd, None):
        cause = f"; retype its U+{ord(char):04X} ({unicodedata.name(char, 'unnamed').lower()})"
    elif "\0" in line:
        cause = "; it has a NUL byte, as UTF-16 has; save the file as UTF-8"
    elif "\r" in line.rstrip("\r"):
        cause = "; its lines end in a bare CR; save the file with LF or CRLF"
    else:
        cause = "; the key is given twice" if complaint.startswith("Cannot overwrite") else ""
    line = line.strip(" \t\r")[:100]
    return f"{complaint[:_MOST_QUOTED]}{cause}{': ' * bool(line)}{line}"


def _quote(value: object) -> str:
    """Quotes a value for a message. A long value loses its middle."""
    text = repr(value)
    if len(text) <= 2 * _MOST_QUOTED:
        return text
    return f"{text[:_MOST_QUOTED]}...{text[-_MOST_QUOTED:]}"


def from_table(table: Mapping[str, Any]) -> Config:
    settings = dict(table)
    handover = settings.pop("handover", {})
    if not isinstance(handover, dict):
        raise ConfigError("handover must be a table: write [handover] on a line of its own")
    settings.update({f"handover.{key}": value for key, value in handover.items()})

    fields: dict[str, Any] = {}
    for key, value in settings.items():
        if key not in _KEYS:
            raise ConfigError(f"unknown key {_quote(key)}{_suggestion(key)}")
        is_valid, expected = _KEYS[key]
        if not is_valid(value):
            raise ConfigError(f"{key} must be {expected}, not {_quote(value)}")
        if (
            key.startswith("exempt_")
            and isinstance(value, list)
            and len(set(value)) > MAX_EXEMPTIONS
        ):
            raise ConfigError(f"{key} has {len(set(value))} entries; the limit is {MAX_EXEMPTIONS}")
        fields[_last_part(key)] = tuple(value) if isinstance(value, list) else value
    return Config(**fields)


def _suggestion(key: str) -> str:
    known = {_last_part(name): name for name in (*_KEYS, "handover")}
    word = _last_part(key)
    if word in known:
        return f"; it belongs {'under' if '.' in known[word] else 'above'} [handover]"
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"; did you mean {known[close[0]]!r}?" if close else ""


def _last_part(key: str) -> str:
    return key.rpartition(".")[2]
