import pytest

from gpufence.config import Config, load
from gpufence.errors import ConfigError

CLEAN = """# café
mode = "audit"
exempt_users = ["root"]
exempt_cgroups = ["/user.slice"]
visible_devices = "uuid"

[handover]
grace_seconds = 5
kill_seconds = 0.5
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "gpufence.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path)

    return read


def test_the_defaults(tmp_path, read):
    users = ("root", "condor", "nvidia-persistenced", "nvpd", "nvidia-dcgm")
    assert (
        load(tmp_path / "absent")
        == read("")
        == Config("enforce", users, (), (), False, "index", 30, None)
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_however_it_was_saved(read, encoding, newline):
    saved = CLEAN.replace("\n", newline).encode(encoding)
    assert read(saved) == Config("audit", ("root",), ("/user.slice",), (), False, "uuid", 5, 0.5)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("exempt_user = []", "unknown key 'exempt_user'; did you mean 'exempt_users'?"),
        ("[handover]\nkil_seconds = 1", "'handover.kil_seconds'; did you mean"),
        ('amd_gpus = ["card0"]', 'amd_gpus must be "headless", or a list of PCI addresses'),
        ("[hand_over]", "did you mean 'handover'?"),
        ("kill_seconds = 1", "it belongs under [handover]"),
        ('[handover]\nmode = "audit"', "it belongs above [handover]"),
        ("handover = 1", "must be a table"),
        ('mode = "Enforce"', 'mode must be "enforce", "audit" or "off", not \'Enforce\''),
        ('exempt_users = "root"', "exempt_users must be a list"),
        ('exempt_users = ["root, condor"]', "exempt_users must be a list"),
        ("exempt_users = [0]", "exempt_users must be a list"),
        ('exempt_cgroups = ["user.slice"]', "as in /proc/PID/cgroup"),
        ('exempt_cgroups = ["/sys/fs/cgroup/user.slice"]', "as in /proc/PID/cgroup"),
        ("[handover]\nkill_seconds = -1", "number of seconds"),
        ("[handover]\nkill_seconds = true", "number of seconds"),
        ("[handover]\nkill_seconds = nan", "number of seconds"),
        ("\nmode = enforce", "line 2"),
        (CLEAN.encode("utf-16"), "line 1 is not UTF-8; save the file as UTF-8"),
        (CLEAN.replace("\n", "\r"), "its lines end in a bare CR"),
        (f"exempt_users = {[f'u{n}' for n in range(1025)]}", "1025 entries; the limit is 1024"),
        (CLEAN.encode("latin-1"), "line 1 is not UTF-8"),
    ],
)
def test_a_mistake_is_named(read, content, words):
    with pytest.raises(ConfigError) as caught:
        read(content)
    assert words in str(caught.value) and "gpufence.toml" in str(caught.value)


def test_a_dangling_link_is_not_taken_for_no_file(tmp_path):
    (tmp_path / "link").symlink_to("nowhere")
    with pytest.raises(ConfigError, match="cannot read"):
        load(tmp_path / "link")
