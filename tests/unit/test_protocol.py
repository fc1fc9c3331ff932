import contextlib
import json

from hypothesis import given
from hypothesis import strategies as st

from gpufence import protocol
from gpufence.errors import ProtocolError, printable
from gpufence.schedulers.htcondor.requests import FenceJob

VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.lists(st.none())
FIELDS = st.sampled_from(["name", "gpus", "cgroup", "share", "wait", "uid"])


def decode(line):
    kinds = (protocol.Grant, protocol.Run, protocol.Release, protocol.Status)
    return protocol.decode_request(line, kinds)


def test_the_wire_format():
    line = b'{"version": 1, "op": "grant", "name": "a", "gpus": "0", "cgroup": "/a", "wait": 3}\n'
    request = protocol.Grant(name="a", gpus="0", cgroup="/a", wait=3)
    assert decode(line) == request
    assert decode(protocol.encode_request(request)) == request


def test_the_wrapper_gets_plain_words():
    request = FenceJob()
    assert request.encode_reply({"variables": {"CUDA_VISIBLE_DEVICES": "0,1"}}) == b"fenced 0,1\n"
    assert request.encode_reply({"variables": None}) == b"pass\n"
    assert request.encode_refusal("why") == b"refused why\n"


@given(
    st.sampled_from(["grant", "run", "release", "status"]) | VALUES, st.dictionaries(FIELDS, VALUES)
)
def test_any_message_gives_a_request_or_one_kind_of_error(op, fields):
    with contextlib.suppress(ProtocolError):
        request = decode(json.dumps({"version": 1, "op": op, **fields}).encode())
        assert all(getattr(request, name) == value for name, value in fields.items())


def test_text_from_jobs_is_made_inert():
    assert printable("é\n\x1b[2J\udcff") == "é\\n\\x1b[2J\\udcff"
