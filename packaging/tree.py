"""The files that the deb and the rpm share. They carry every library, so a node fetches nothing."""

import gzip
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from click_man.core import write_man_pages

from gpufence import schedulers
from gpufence.cli import gpufence
from gpufence.cli.setup import completion_script
from gpufence.install import package

SOURCES = Path(__file__).parent
HOME = package.LIBRARIES
# Only cffi's backend is built for one Python, so there is a copy for each.
PYTHONS = [f"3.{minor}" for minor in range(10, 16)]

_COMPLETIONS = {
    "bash": "bash-completion/completions/gpufence",
    "fish": "fish/vendor_completions.d/gpufence.fish",
    "zsh": "zsh/site-functions/_gpufence",
}


def put(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def fill_in(template: Path, facts: Mapping[str, str]) -> str:
    return re.sub(r"@([A-Z_]+)@", lambda found: facts[found[1]], template.read_text())


def lay_out(wheel: Path, tree: Path) -> None:
    home = Path(f"{tree}{HOME}")
    _libraries(wheel, home)
    [own] = metadata.distributions(name="gpufence", path=[str(home)])
    _programs(tree, home, own)
    for file in (home / "gpufence/systemd").iterdir():
        folder = "udev/rules.d" if file.suffix == ".rules" else "systemd/system"
        put(tree / "usr/lib" / folder / file.name, file.read_text())
    drop_in = tree / "usr/lib/systemd/system/gpufence.service.d/hooks.conf"
    put(drop_in, (SOURCES / "common/hooks.conf").read_text())
    put(tree / "etc/gpufence/gpufence.toml", (SOURCES / "common/gpufence.toml").read_text())
    _documents(tree / "usr/share", own.version)


def _pip_install(target: Path, python: str, *what: str | Path) -> None:
    machine = platform.machine()
    platforms = [f"--platform={each}_{machine}" for each in ("manylinux2014", "linux")]
    only_wheels = ["--only-binary=:all:", f"--python-version={python}", *platforms]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *only_wheels]
    subprocess.run([*install, "--target", target, *what], check=True)


def _libraries(wheel: Path, home: Path) -> None:
    # pip goes by its own Python when it reads which dependencies an older one has.
    _pip_install(home, PYTHONS[0], wheel, "tomli")
    [cffi] = metadata.distributions(name="cffi", path=[str(home)])
    for python in PYTHONS[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            _pip_install(Path(scratch), python, "--no-deps", f"cffi=={cffi.version}")
            for backend in Path(scratch).glob("_cffi_backend*.so"):
                shutil.copy(backend, home)
    # These only serve to compile, or to test.
    for unused in ("cffi", "pycparser*", "psutil/tests", "example.py"):
        for path in home.glob(unused):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in filter(Path.is_file, list(home.rglob("*"))):
        if path.name in ("REQUESTED", "direct_url.json"):
            path.unlink()
        elif path.suffix == ".so":
            subprocess.run(["strip", "--strip-unneeded", "-R", ".comment", path], check=True)
            path.chmod(0o755)
        elif path.parent != home / "bin":
            path.chmod(0o644)
            if path.suffix == ".py" and path.read_bytes().startswith(b"#!"):
                path.write_bytes(b"#" + path.read_bytes()[2:])  # a module, and no program


def _programs(tree: Path, home: Path, own: metadata.Distribution) -> None:
    hooks = Path(f"{tree}{package.HOOKS}")
    for entry in own.entry_points:
        facts = {"PYTHONS": repr(PYTHONS), "MODULE": entry.module, "FUNCTION": entry.attr}
        folder = tree / "usr/bin" if entry.name == "gpufence" else hooks
        put(folder / entry.name, fill_in(SOURCES / "common/launcher.in", facts), 0o755)
    for name in (name for admin in schedulers.all_admins() for name in admin.hook_files):
        if not (hooks / name).exists():  # it is not Python, and so needs no launcher
            shutil.copy(home / "bin" / name, hooks)
    shutil.rmtree(home / "bin")
    # `integrate` finds the hooks through this.
    [record] = home.glob("gpufence-*.dist-info/RECORD")
    record.write_text(
        "".join(f"{package.LINKS / hook.name},,\n" for hook in sorted(hooks.iterdir()))
    )


def _documents(share: Path, version: str) -> None:
    for page in (*SOURCES.parent.glob("*.md"), *SOURCES.parent.glob("docs/*.md")):
        text = re.sub(r"\]\((docs|\.\.)/(?=\w+\.md)", "](", page.read_text())
        put(share / "doc/gpufence" / page.name, text)
    for shell, path in _COMPLETIONS.items():
        put(share / path, completion_script(gpufence, shell))

    pages = share / "man/man1"
    pages.mkdir(parents=True)
    write_man_pages("gpufence", gpufence, version=version, target_dir=str(pages))
    for page in list(pages.iterdir()):
        page.with_suffix(".1.gz").write_bytes(gzip.compress(page.read_bytes(), mtime=0))
        page.unlink()

    advice = "# For a site with no hooks of its own. `gpufence integrate {}` keeps yours.\n"
    for admin in schedulers.all_admins():
        lines = advice.format(admin.name) + admin.example_lines(package.LINKS)
        put(share / f"gpufence/{admin.name}.conf", lines)
    shutil.copy(SOURCES / "prometheus/gpufence-alerts.yml", share / "gpufence")
    shutil.copy(SOURCES / "grafana/gpufence-dashboard.json", share / "gpufence")
    for file in filter(Path.is_file, (SOURCES / "ansible").rglob("*")):
        put(share / "gpufence" / file.relative_to(SOURCES), file.read_text())
