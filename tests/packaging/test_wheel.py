"""Installations by pip, outside the checkout."""

import os
import subprocess
import sys
import tarfile
import zipfile

import pytest

from support.node import one_line
from support.packages import CHECKOUT, built

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PYTHONS = os.environ.get("PYTHONS", "3.10 3.15").split()
# All of tests/kernel would take too long for each: make test PYTHON=… does that.
SAMPLE = ["tests/unit", "tests/kernel/test_run.py", "--ignore=tests/unit/test_ledger_machine.py"]


def install(python, folder, what):
    subprocess.run([python, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", what], check=True, cwd="/")
    return folder / "bin"


def demo(*command):
    result = subprocess.run([*command, "demo"], cwd="/", capture_output=True, text=True)
    assert result.returncode == 0 and "nobody opened another's" in result.stdout, result


def test_the_wheel_and_the_sdist_carry_the_compiled_parts(tmp_path):
    wheel = built("*-cp310-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        [wrapper] = (name for name in archive.namelist() if name.endswith("-wrapper"))
        assert "gpufence_bpf/_shim.abi3.so" in archive.namelist()
        headers = subprocess.check_output(["readelf", "-l", archive.extract(wrapper, tmp_path)])
        assert b"LOAD" in headers and b"INTERP" not in headers
    with tarfile.open(built("*.tar.gz")) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"bpf/shim.c", "hooks/htcondor/wrapper.c", "LICENSE"} < names


@pytest.mark.parametrize("version", PYTHONS)
def test_the_wheel_on_python(version, tmp_path):
    python = CHECKOUT / f"build/python-{version}/bin/python"
    commands = install(python, tmp_path, f"{built('*.whl')}[test]")
    demo(commands / "gpufence")
    command = [commands / "pytest", "-q", *SAMPLE]
    assert subprocess.run(command, cwd=CHECKOUT).returncode == 0


def test_from_a_git_url(tmp_path):
    demo(install(sys.executable, tmp_path, f"git+file://{CHECKOUT}") / "gpufence")


def test_one_command_gives_the_same_units_and_another_takes_them_away(bare):
    units = "/etc/systemd/system"
    bare.sh(f"mkdir -p {units}; touch {units}/gpufence.service")
    assert "move it away" in one_line(bare.gpufence("service", "install"))
    bare.sh(f"rm {units}/gpufence.service")
    for _ in range(2):
        assert "enforces at once" in bare.gpufence("service", "install").stdout
    command = bare.sh("realpath $(command -v gpufence)").strip()
    for shipped in (CHECKOUT / "packaging/systemd").iterdir():
        text = shipped.read_text().replace("/usr/bin/gpufence", command)
        folder = "/etc/udev/rules.d" if shipped.suffix == ".rules" else units
        assert bare.read(f"{folder}/{shipped.name}").endswith(text)

    bare.start_daemon()
    assert bare.opens() == set() and bare.gpufence("service", "remove").returncode == 0
    assert len(bare.opens()) == 4 and "gpufence" not in bare.sh(f"ls -R {units} /etc/udev")
