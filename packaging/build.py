"""Makes the deb or the rpm from the wheel: python packaging/build.py deb|rpm WHEEL DIRECTORY"""

import gzip
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from email.utils import formatdate
from importlib import metadata
from pathlib import Path

from tree import HOME, PYTHONS, SOURCES, fill_in, lay_out, put

PACKAGER = os.environ.get("PACKAGER", "The gpufence developers <gpufence@example.org>")
RELEASE = os.environ.get("RELEASE", "1")


def main(kind: str, wheel: str, directory: str) -> None:
    os.umask(0o022)
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, "tree")
        lay_out(Path(wheel).resolve(), tree)
        {"deb": _deb, "rpm": _rpm}[kind](tree, _facts(tree), Path(directory).resolve())


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def _facts(tree: Path) -> dict[str, str]:
    libraries = {each.name: each.version for each in metadata.distributions(path=[f"{tree}{HOME}"])}
    symbols = _output("objdump", "--dynamic-syms", *tree.rglob("*.so"))
    glibc = max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", symbols))
    return {
        "VERSION": libraries.pop("gpufence"),
        "RELEASE": RELEASE,
        "PACKAGER": PACKAGER,
        "GLIBC": f"2.{glibc}",
        "OLDEST_PYTHON": PYTHONS[0],
        "TOO_NEW_PYTHON": f"3.{int(PYTHONS[-1].removeprefix('3.')) + 1}",
        "BEFORE_INSTALL": (SOURCES / "common/before-install").read_text().strip(),
        "LIBRARIES": "\n".join(
            f"  {name} {version}" for name, version in sorted(libraries.items())
        ),
    }


def _deb(tree: Path, facts: dict[str, str], directory: Path) -> None:
    sources, documents = SOURCES / "deb", tree / "usr/share/doc/gpufence"
    (tree / "usr/share/zsh/site-functions").rename(tree / "usr/share/zsh/vendor-completions")
    put(documents / "copyright", fill_in(sources / "copyright", facts))
    put(tree / "usr/share/lintian/overrides/gpufence", (sources / "lintian-overrides").read_text())
    changelog = (
        f"gpufence ({facts['VERSION']}-{RELEASE}) unstable; urgency=medium\n\n"
        f"  * Version {facts['VERSION']}.\n\n -- {PACKAGER}  {formatdate(localtime=True)}\n"
    )
    (documents / "changelog.Debian.gz").write_bytes(gzip.compress(changelog.encode(), mtime=0))

    files = {
        str(p.relative_to(tree)): p.read_bytes() for p in sorted(tree.rglob("*")) if p.is_file()
    }
    settings = [name for name in files if name.startswith("etc/")]
    sums = (f"{hashlib.md5(files[n]).hexdigest()}  {n}\n" for n in files if n not in settings)
    put(tree / "DEBIAN/md5sums", "".join(sums))
    put(tree / "DEBIAN/conffiles", "".join(f"/{name}\n" for name in settings))
    facts = facts | {
        "DEB_ARCH": _output("dpkg", "--print-architecture"),
        "KILOBYTES": str(sum(len(data) // 1024 + 1 for data in files.values())),
    }
    put(tree / "DEBIAN/control", fill_in(sources / "control", facts))
    for script in ("preinst", "postinst", "prerm", "postrm"):
        put(tree / "DEBIAN" / script, fill_in(sources / script, facts), 0o755)
    print(_output("dpkg-deb", "--root-owner-group", "-Zxz", "-z3", "--build", tree, directory))


def _rpm(tree: Path, facts: dict[str, str], directory: Path) -> None:
    put(tree / "usr/share/licenses/gpufence/LICENSE", (SOURCES.parent / "LICENSE").read_text())
    beside = (f"/usr/bin/python{version}" for version in PYTHONS)
    facts = facts | {"RPM_PYTHONS": " or ".join(beside), "RPM_DATE": time.strftime("%a %b %d %Y")}
    top = tree.parent / "rpm"
    put(top / "gpufence.spec", fill_in(SOURCES / "rpm/gpufence.spec", facts))
    macros = [
        f"--define={each}" for each in (f"_topdir {top}", f"tree {tree}", f"_dbpath {top}/db")
    ]
    _output("rpmbuild", "--quiet", "-bb", *macros, top / "gpufence.spec")
    [package] = top.glob("RPMS/*/*.rpm")
    print(shutil.copy(package, directory))


if __name__ == "__main__":
    main(*sys.argv[1:])
