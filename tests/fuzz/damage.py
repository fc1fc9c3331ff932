"""Damages valid input, which reaches deeper than random text, and judges what a parser does."""

import contextlib
import json
import shutil
import signal

from hypothesis import strategies as st

LONG = 60_000  # a parser that takes quadratic time needs many seconds for this
HUGE_NUMBER = "9" * 5000  # more digits than int() takes
ARABIC_ONE = "\u0661"  # a digit to \d, isdecimal() and int()
DEEP = "[" * 5000

_CPU_SECONDS = 2
_PIECES = st.sampled_from(
    [
        *"\n\r\t\0\x1b\x1c\u2028\xa0\ufeff\udcff\xb2 ,:;=-+_./\\|@#$'\"()[]{}019aF",
        *("", ARABIC_ONE, HUGE_NUMBER, DEEP, "4294967296"),
    ]
)
_PLACES = st.integers(0, 9999)
_EDITS = st.tuples(
    st.sampled_from(["insert", "replace", "repeat", "copy", "cut"]),
    _PLACES,
    st.integers(1, 12),
    _PIECES,
)
_JSON_VALUES = st.sampled_from(
    [
        *(None, True, False, 0, -1, 7, 2**64, 10**400, 0.5, float("nan"), float("inf")),
        *("", "x", "0", "\0\n\x1b\udcff", "0001-01-01T00:00:00.000000Z", "2026-01-01"),
        *([], [None], ["x"], [[]], [1, 2, 3], [[1, 2, 3]], [{}], {}, {"x": 1}),
    ]
)


def damaged(texts):
    return st.builds(_edited, texts, st.lists(_EDITS, min_size=1, max_size=3))


def _edited(text, edits):
    for action, place, length, piece in edits:
        at = place % (len(text) + 1)
        before, span, after = text[:at], text[at : at + length], text[at + length :]
        if action == "insert":
            text = before + piece + span + after
        elif action == "replace":
            text = before + piece + (span + after)[1 + length // 4 :]
        elif action == "repeat":
            unit = span[: 1 + length % 4] or piece[:1]
            text = before + unit * (LONG // max(len(unit), 1)) + span + after
        elif action == "copy":
            text = before + text
        else:
            text = before
    return text


def damaged_json(values):
    """Still JSON, with one or two values gone or of another kind."""
    changes = st.tuples(_PLACES, st.booleans(), _JSON_VALUES)
    return st.builds(_changed, values, st.lists(changes, min_size=1, max_size=2))


def _changed(value, changes):
    top = [json.loads(json.dumps(value))]
    for place, is_removed, other in changes:
        places = list(_places(top))
        parent, key = places[-1 - place % len(places)]
        if is_removed and parent is not top:
            del parent[key]
        else:
            parent[key] = json.loads(json.dumps(other))
    return top[0]


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def raw(text):
    return text.encode(errors="surrogateescape")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(raw(text))
    return path


def emptied(directory):
    """Examples share their test's fixtures."""
    for each in directory.iterdir():
        shutil.rmtree(each) if each.is_dir() else each.unlink()
    return directory


@contextlib.contextmanager
def promptly(*errors):
    """The block ends soon, and fails only with one of these errors, in one printable line."""

    def interrupt(*_):
        raise AssertionError(f"it takes more than {_CPU_SECONDS} s")

    # By CPU time, so that a busy machine fails no test.
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
    try:
        yield
    except errors as error:
        assert str(error) and str(error).isprintable()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
