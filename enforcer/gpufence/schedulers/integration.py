"""What `gpufence integrate` finds for either scheduler, and how it changes their files."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .. import files


@dataclass
class Integration:
    """The lines for a scheduler, and what became of them."""

    configuration: str
    warnings: list[str]
    file: Path | None = None  # where they belong
    changed: list[Path] = field(default_factory=list)  # or would have to change


def read_text(path: Path) -> str:
    """Byte for byte, so that it can be written back. Empty if there is no such file."""
    try:
        return path.read_bytes().decode(errors="surrogateescape")
    except FileNotFoundError:
        return ""


def differing(texts: Mapping[Path, str]) -> list[Path]:
    return [path for path, text in texts.items() if read_text(path) != text]


def write(texts: Mapping[Path, str]) -> None:
    """Replaces each file that differs, in one step. Its mode, its owner and links to it stay."""
    for path in differing(texts):
        real = path.resolve()
        old = os.stat(real) if real.exists() else None
        mode, owner = (old.st_mode & 0o7777, (old.st_uid, old.st_gid)) if old else (0o644, None)
        files.replace(real, texts[path], mode, durable=True, owner=owner)


def joined(site: str, ours: str) -> str:
    """Our lines after the site's, with one empty line between them."""
    above = site.rstrip("\n")
    return f"{above}\n\n{ours.lstrip()}" if above else ours.lstrip()
