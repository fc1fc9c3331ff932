"""gpufence.toml, as people save it."""

import json
import os
from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpufence import config
from gpufence.config import Config
from gpufence.errors import ConfigError
from gpufence_hooks import modes

from .damage import DEEP, HUGE_NUMBER, damaged, promptly, write


def some(*values):
    return st.lists(st.sampled_from(values), max_size=3).map(tuple)


SECONDS = st.integers(0, 86400) | st.floats(0, 86400)
CONFIGS = st.builds(
    Config,
    st.sampled_from(["enforce", "audit", "off"]),
    some("root", "zoë", "LAB\\a", "a#b"),
    some("/user.slice", "/a b/\u201cc\u201d", "/a\\x2db.service"),
    some("dcgm-exporter", "image:lab:5000/monitor:3"),
    st.booleans(),
    st.sampled_from(["index", "uuid"]),
    SECONDS,
    SECONDS,
    st.just("headless") | some("0000:c1:00.0", "C1:00.0"),
    st.integers(1, 4096),
)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig"])
NEWLINES = st.sampled_from(["\n", "\r\n", "\t# \u201ccafé\u201d\xa0\n\n\t"])


def text_of(settings):
    table = config.as_table(settings)
    sections = [table, table.pop("handover")]
    lines = ("".join(f"{config.as_line(*pair)}\n" for pair in each.items()) for each in sections)
    return "[handover]\n".join(lines)


@given(CONFIGS, ENCODINGS, NEWLINES, st.sampled_from(["=", "\t=\t"]))
@example(Config("audit"), "utf-8-sig", "\r\n", "=")
def test_however_it_was_saved_it_gives_its_settings(scratch, settings, encoding, newline, equals):
    text = f"# GPUs\n{text_of(settings)}".replace(" = ", equals).replace("\n", newline)
    path = scratch / "gpufence.toml"
    path.write_bytes(text.encode(encoding))
    assert config.load(path) == settings
    path.write_bytes(f"{text}a typo".encode(encoding))
    assert (modes.named_in(path) or "enforce") == settings.mode


@given(damaged(CONFIGS.map(text_of)))
@example(f"log_megabytes = {HUGE_NUMBER}")
@example(f"log_megabytes = 0x{HUGE_NUMBER}")
@example(f"exempt_users = {DEEP}")
@example("mode" + ".a" * 30000 + " = 1")
def test_damage_is_refused_in_a_short_line_or_gives_what_the_file_says(scratch, text):
    path = write(scratch / "gpufence.toml", text)
    with promptly(ConfigError):
        modes.named_in(path)
        try:
            settings = config.load(path)
        except ConfigError as error:
            assert str(path) in str(error) and len(str(error)) < 2000
            raise
        changed = asdict(settings).items() - asdict(Config()).items()
        assert all(key in text for key, _ in changed) and json.dumps(asdict(settings))
        assert config.load(write(path, text_of(settings))) == settings


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("mode = \u201caudit\u201d", "U+201C (left double quotation mark)"),
        ("exempt_users = [\u2018root\u2019]", "U+2018 (left single quotation mark)"),
        ('mode = "audit\u201d\n', "U+201D (right double quotation mark)"),
        ('mode = "audit\u201d', "U+201D (right double quotation mark)"),
        ('\xa0mode = "audit"', "U+00A0 (no-break space)"),
        ('mode = "audit"\xa0\n', "U+00A0 (no-break space)"),
        ('mo\u200bde = "audit"', "U+200B (zero width space)"),
        ('\n\ufeffmode = "audit"', "U+FEFF (zero width no-break space)"),
        ('mode = "audit\u200b"', "not 'audit\\u200b'"),
        ('mode = "audit"\n\0\0\0\0', "line 2, column 1); it has a NUL byte"),
        ('mode = "audit"\nmode = "enforce"\n', "given twice"),
        ('mode = "audit"\nmode = "enforce"', 'given twice: mode = "enforce"'),
        ("[handover]\n[handover]\n", "twice"),
        ('mode = "audit"'.encode("utf-16-le"), "save the file as UTF-8"),
        ('mode = "audit"'.encode("utf-16-be"), "save the file as UTF-8"),
        ('mode = "audit"'.encode("utf-32"), "save the file as UTF-8"),
        ("#\n" * 2**20, "larger than"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_the_cause_is_named(scratch, content, words):
    path = scratch / "gpufence.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ConfigError) as caught:
        config.load(path)
    assert words in str(caught.value)


@pytest.mark.timeout(10)
def test_a_pipe_is_read_but_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(ConfigError, match="pipe"):
        config.load(tmp_path / "fifo")
    assert not modes.named_in(tmp_path / "fifo")
    reading, writing = os.pipe()
    os.write(writing, b'mode = "audit"')
    os.close(writing)
    with open(reading):
        assert config.load(Path(f"/dev/fd/{reading}")).mode == "audit"
