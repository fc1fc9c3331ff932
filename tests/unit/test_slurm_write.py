"""`gpufence integrate slurm --write` and `--check`, on files alone."""

import os

import pytest

from gpufence.errors import GpufenceError
from gpufence.schedulers.slurm import integrate
from gpufence.schedulers.slurm.setup import programs_for
from gpufence_hooks.slurm import HOOKS
from gpufence_hooks.slurm.chain import is_hook
from gpufence_hooks.slurm.conf import Conf
from gpufence_hooks.slurm.slurmd import Installation

SITE = "ClusterName=lab # é\nPrologFlags=X11\nProlog=/p\nTaskProlog=/t\nHealthCheckProgram=/h\n"


@pytest.fixture(params=[(22, 5), (24, 11)], ids=["22.05", "24.11"])
def version(request, monkeypatch):
    monkeypatch.setattr(Installation, "version", lambda _: request.param)
    return request.param


@pytest.fixture
def conf(tmp_path, monkeypatch, version):
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    (tmp_path / "slurm.conf").write_text(SITE)
    return tmp_path / "slurm.conf"


def write(file=None):
    """Returns whether anything changed. A check agrees beforehand, and a second run is idle."""
    would = integrate.update(file, writes=False).changed
    assert integrate.update(file, writes=True).changed == would
    assert integrate.update(file, writes=False).changed == []
    return bool(would)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_each_hook_runs_once_and_the_sites_lines_stay(conf, version):
    assert write() and not write()
    result = Conf(conf)
    for key in HOOKS:
        first, *others = programs_for(result, key, version)
        assert is_hook(first, key)
        assert others == (["/p"] if (key, version) == ("Prolog", (24, 11)) else [])
    assert SITE in conf.read_text() and result.last("PrologFlags") == "X11"
    assert [result.chained(key) for key in ("TaskProlog", "HealthCheckProgram")] == ["/t", "/h"]


def test_case_35_it_follows_each_change_of_the_sites(conf):
    write()
    edit(conf, "\nTaskProlog=/t", "\nTaskProlog=/new")
    assert write() and Conf(conf).chained("TaskProlog") == "/new"
    conf.write_text(f"{conf.read_text()}TaskProlog=/later\nPrologFlags=Serial")
    assert write() and Conf(conf).chained("TaskProlog") == "/later"
    assert Conf(conf).last("PrologFlags") == "Serial,Contain"
    edit(conf, "\nHealthCheckProgram=/h", "")
    assert write() and Conf(conf).chained("HealthCheckProgram") == ""


def test_lines_that_were_pasted_twice_and_then_stood_in_for_the_sites_own(conf):
    for _ in range(2):
        conf.write_text(conf.read_text() + integrate.integrate().configuration)
    for line in ("PrologFlags=X11\n", "TaskProlog=/t\n"):
        edit(conf, line, "")
    assert write()
    result = Conf(conf)
    assert result.all("PrologFlags") == ["X11"] and result.chained("TaskProlog") == "/t"
    assert len(result.all("Epilog")) == 1


def test_a_file_of_its_own(conf):
    own = conf.with_name("gpufence.conf")
    with pytest.raises(GpufenceError, match="does not include"):
        write(own)
    conf.write_text(f"{SITE}Include gpufence.conf\n")
    assert write(own) and not write()
    assert conf.read_text() == f"{SITE}Include gpufence.conf\n"
    conf.write_text(f"{SITE}Include gpufence.conf\nTaskProlog=/later\n")
    with pytest.raises(GpufenceError, match="TaskProlog is set again"):
        write(own)
    assert write() and own.read_text() == "" and Conf(conf).chained("TaskProlog") == "/later"


@pytest.mark.parametrize("text", [b"A=\xe9\r\nB=2\r\n", b"\xef\xbb\xbfA=1", b"A=1 \\", b""])
def test_the_file_keeps_its_bytes_its_mode_its_owner_and_its_link(conf, text):
    real = conf.with_name("real.conf")
    conf.rename(real)
    conf.symlink_to(real.name)
    real.write_bytes(text)
    real.chmod(0o640)
    os.chown(real, 7, 8)
    assert write() and conf.is_symlink() and real.read_bytes().startswith(text)
    assert (real.stat().st_mode & 0o777, real.stat().st_uid, real.stat().st_gid) == (0o640, 7, 8)
    assert Conf(conf).last("PrologFlags") == "Contain"
    assert sorted(os.listdir(conf.parent)) == ["real.conf", "slurm.conf"]


def test_a_configless_nodes_copy_is_not_written(tmp_path, monkeypatch):
    (tmp_path / "conf-cache").mkdir()
    (tmp_path / "conf-cache/slurm.conf").write_text(SITE)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "conf-cache/slurm.conf"))
    with pytest.raises(GpufenceError, match="copy of the controller's"):
        write()
