"""Builds the deb in an arm64 guest, and tests there. Only `make test-arm64` runs this."""

import runpy
import subprocess
import sys
import tarfile
import time
from importlib import metadata
from pathlib import Path

import pytest

from support.guest import Guest
from support.packages import CHECKOUT, PACKAGED

from .test_old_kernels import USUAL

GUARD = "tests/kernel/test_guard.py"
CHOSEN = [GUARD, *(each for each in USUAL.split() if not each.startswith(GUARD))]
KEPT = CHECKOUT / "dist/arm64"
ENVIRONMENT = {"CC": "gcc", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels", "SLOWNESS": "10"}
HOUR = 3600


def download_wheels(folder):
    """What packaging/build.py asks pip for, and click-man, which it imports."""
    oldest, *others = runpy.run_path(CHECKOUT / "packaging/tree.py")["PYTHONS"]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
    pip += ["--only-binary=:all:", "--platform=manylinux2014_aarch64", "--python-version"]
    needed = [each for each in metadata.requires("gpufence") if ";" not in each]
    subprocess.run([*pip, oldest, *needed, "tomli", "click-man"], check=True)
    [cffi] = folder.glob("cffi-*")
    for python in others:
        subprocess.run([*pip, python, "--no-deps", f"cffi=={cffi.name.split('-')[1]}"], check=True)
    return folder


def pack_checkout(path):
    """An archive keeps the files' modes, some of which go into the deb."""
    git = ["git", "-c", f"safe.directory={CHECKOUT}", "ls-files", "-z", "-co", "--exclude-standard"]
    with tarfile.open(path, "w") as archive:
        for name in subprocess.check_output(git, cwd=CHECKOUT, text=True).split("\0"):
            if (CHECKOUT / name).is_file():
                archive.add(CHECKOUT / name, name)
    return path


def step(guest, *command):
    print("\n#", *command, flush=True)
    began = time.monotonic()
    result = guest.start("env", "--chdir=/srv", *command, env=ENVIRONMENT).wait(HOUR)
    print(f"{result.stdout}{result.stderr}[{time.monotonic() - began:.0f} s]", flush=True)
    assert result.returncode == 0
    return result.stdout


@pytest.mark.timeout(3 * HOUR)
def test_on_arm64(tmp_path):
    files = {
        "/srv/checkout.tar": pack_checkout(tmp_path / "checkout.tar"),
        "/wheels": download_wheels(tmp_path / "wheels"),
    }
    with Guest("arm64", emulated=True, files=files, arm64=True) as guest:
        assert step(guest, "uname", "-rm").endswith(" aarch64\n")
        assert step(guest, "getconf", "PAGESIZE") == "16384\n"
        guest.sh("tar -xf /srv/checkout.tar -C /srv")
        # pip does not start without this file, which only a real installation makes.
        guest.sh("cat /usr/share/ca-certificates/*/* >/etc/ssl/certs/ca-certificates.crt")

        # `make deb` would also install the linters and compile three times.
        step(guest, "python", "-m", "build", "--wheel", "--no-isolation")
        wheel = guest.sh("ls /srv/dist/*.whl").strip()
        step(guest, "python", "-m", "pip", "install", "--no-compile", wheel, "click-man")
        step(guest, "python", "packaging/build.py", "deb", wheel, "dist")
        deb = Path(guest.sh("ls /srv/dist/*_arm64.deb").strip())

        step(guest, "dpkg", "--install", deb)
        step(guest, PACKAGED, "demo")
        KEPT.mkdir(parents=True, exist_ok=True)
        (KEPT / deb.name).write_bytes(guest.call(deb.read_bytes))

        step(guest, "python", "-m", "pytest", "--verbose", "--timeout=3000", *CHOSEN)
    print(f"\nThe deb is {KEPT / deb.name}")
