"""The containers that Docker and root's podman know, from the files that they keep.

The files, and not an engine's socket: they are there before the engine starts at boot, podman has
no daemon to ask, and a hung engine holds nothing up. Everything here can stall on a disk.
"""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .. import files
from ..config import IMAGE_PREFIX
from ..model import ProcessId
from . import containers, processes

DOCKER_PID = "/run/docker.pid"
_DOCKER_SETTINGS = "/etc/docker/daemon.json"
_DOCKER_ROOTS = ("/var/lib/docker", "/var/snap/docker/common/var-lib-docker")
_PODMAN_SETTINGS = "/etc/containers/storage.conf"
_PODMAN_ROOT = "/var/lib/containers/storage"
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)
_ID = re.compile(r"[0-9a-f]{64}")
# A container that was given no name gets one of these words, and a scientist's name.
_MADE_UP_NAME = re.compile(
    """(admiring|adoring|affectionate|agitated|amazing|angry|awesome|beautiful|blissful|bold|boring
    |brave|busy|charming|clever|compassionate|competent|condescending|confident|cool|cranky|crazy
    |dazzling|determined|distracted|dreamy|eager|ecstatic|elastic|elated|elegant|eloquent|epic
    |exciting|fervent|festive|flamboyant|focused|friendly|frosty|funny|gallant|gifted|goofy
    |gracious|great|happy|hardcore|heuristic|hopeful|hungry|infallible|inspiring|intelligent
    |interesting|jolly|jovial|keen|kind|laughing|loving|lucid|magical|modest|musing|mystifying
    |naughty|nervous|nice|nifty|nostalgic|objective|optimistic|peaceful|pedantic|pensive|practical
    |priceless|quirky|quizzical|recursing|relaxed|reverent|romantic|sad|serene|sharp|silly|sleepy
    |stoic|strange|stupefied|suspicious|sweet|tender|thirsty|trusting|unruffled|upbeat|vibrant
    |vigilant|vigorous|wizardly|wonderful|xenodochial|youthful|zealous|zen)_[a-z]+[0-9]?""",
    re.VERBOSE,
)
_HUB = re.compile(rf"(?<={IMAGE_PREFIX})(docker\.io/)?(library/)?")  # Docker leaves it out


class Container(NamedTuple):
    """One container, which may or may not run."""

    id: str
    name: str
    image: str

    @property
    def repository(self) -> str:
        """Its image without the tag, which changes at each update."""
        return re.sub(r"(:[^/@]*)?(@.*)?\Z", "", self.image, count=1)

    @property
    def entry(self) -> str:
        """What to write in exempt_containers, so that it still applies after a re-creation."""
        is_made_up = self.image and _MADE_UP_NAME.fullmatch(self.name)
        return IMAGE_PREFIX + self.repository if is_made_up else self.name

    def is_among(self, entries: Collection[str]) -> bool:
        own = (self.name, IMAGE_PREFIX + self.image, IMAGE_PREFIX + self.repository)
        return not {_HUB.sub("", each) for each in own}.isdisjoint(_HUB.sub("", e) for e in entries)


class Engines:
    """Keep one for all readings: it reads only the files that have changed."""

    def __init__(self) -> None:
        self.folders: set[Path] = set()  # where a change would show, as of the last reading
        self._docker_roots = set(map(Path, _DOCKER_ROOTS))
        self._read: dict[Path, tuple[int, list[Container]]] = {}

    def containers(self) -> list[Container]:
        # A root stays on the list, since containers can outlive the dockerd that named it.
        self._docker_roots = self._docker_roots | set(map(Path, docker_setting("data-root")))
        lists = [
            folder
            for root in self._docker_roots
            for pattern in ("containers", "*.*/containers")  # the second is for userns-remap
            for folder in root.glob(pattern)
        ]
        of_docker = [folder / name for folder in lists for name in files.names_in(folder)]
        podman_root = _podman_root()
        of_podman = list(podman_root.glob("*-containers"))
        # An engine's first run makes its root, and dockerd may name that only as it starts.
        starts = map(_nearest_folder, (*self._docker_roots, podman_root, Path(DOCKER_PID)))
        self.folders = {*lists, *of_docker, *of_podman, *starts}
        paths = [folder / "config.v2.json" for folder in of_docker]
        paths += (path for folder in of_podman for path in folder.glob("*containers.json"))
        self._read = read = {path: self._reread(path) for path in paths}
        return [each for _, found in read.values() for each in found]

    def around(self, cgroup_path: str) -> Container | None:
        """Returns the container that a cgroup is in."""
        ids = containers.ids_in(cgroup_path)
        return next((each for each in self.containers() if each.id in ids), None) if ids else None

    def _reread(self, path: Path) -> tuple[int, list[Container]]:
        """A file that cannot be read leaves its last reading in force."""
        last, changed_at = self._read.get(path, (0, [])), files.changed_at(str(path))
        with contextlib.suppress(*_UNREADABLE):
            if changed_at != last[0]:
                return changed_at, parse(files.read(path))
        return last


def parse(text: bytes) -> list[Container]:
    """Reads Docker's file about one container, or podman's about all."""
    document = json.loads(text)
    found = _of_podman(document) if isinstance(document, list) else _of_docker(document)
    return [
        each
        for each in found
        if all(isinstance(field, str) for field in each) and _ID.fullmatch(each.id)
    ]


def _of_docker(record: dict[str, Any]) -> Iterator[Container]:
    yield Container(record["ID"], record["Name"].lstrip("/"), record["Config"]["Image"])


def _of_podman(records: list[dict[str, Any]]) -> Iterator[Container]:
    for record in records:
        image = json.loads(record.get("metadata") or "{}").get("image-name", "")
        yield from (Container(record["id"], name, image) for name in record.get("names") or ())


def dockerd() -> ProcessId | None:
    with contextlib.suppress(OSError, ValueError):
        process = processes.identify(int(files.read(DOCKER_PID)))
        return process if process and processes.command_name(process) == "dockerd" else None
    return None


def docker_setting(name: str) -> list[str]:
    """Returns dockerd's value from its command line or its file, or nothing."""
    words: list[str] = []
    with contextlib.suppress(OSError):
        words = processes.command_line(process) if (process := dockerd()) else []
    found = option_values(words, f"--{name}")
    with contextlib.suppress(*_UNREADABLE):
        path = [_DOCKER_SETTINGS, *option_values(words, "--config-file")][-1]
        found += [json.loads(files.read(path))[name]]
    return [each for each in found if each and isinstance(each, str)][:1]


def option_values(words: list[str], option: str) -> list[str]:
    """Finds `--option VALUE` and `--option=VALUE` in a command line."""
    return [
        following if word == option else word.partition("=")[2]
        for word, following in itertools.pairwise([*words, ""])
        if word.partition("=")[0] == option
    ]


def _nearest_folder(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.isdir(each))


def _podman_root() -> Path:
    with contextlib.suppress(OSError):
        text = files.read_text(_PODMAN_SETTINGS)
        if found := re.search(r"""^\s*graphroot\s*=\s*["'](/.*?)["']""", text, re.M):
            return Path(found[1])
    return Path(_PODMAN_ROOT)
