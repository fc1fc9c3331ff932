"""Requests and replies, as the daemon, the CLI and Slurm's hooks read them."""

import json
import math
from dataclasses import asdict
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpufence import protocol
from gpufence.errors import ProtocolError, RefusedError, printable
from gpufence.schedulers.htcondor.requests import FenceJob
from gpufence.schedulers.slurm.requests import Epilog, HealthCheck, Prolog
from gpufence_hooks import link

from .damage import DEEP, HUGE_NUMBER, damaged, damaged_json, promptly, raw

TEXT = st.text(max_size=20)
NAMES = st.sampled_from(["a", "48.0", "job_7@n1"])
UIDS = st.integers(0, 2**32 - 2)
LEASE = {
    "name": NAMES,
    "gpus": TEXT,
    "share": st.booleans(),
    "wait": st.integers(0, 86400) | st.floats(0, 86400),
    "preempt": st.booleans(),
}
NODE = {"node": st.sampled_from(["n1", "gpu-07.lab"]), "conf": st.sampled_from(["", "/é/s.conf"])}
JOB = NODE | {
    "job_id": UIDS.map(str),
    "sluid": st.sampled_from(["", "s8FGTR2Q9XK100"]),
    "positions": st.lists(st.integers(0, 9999).map(str), max_size=8).map(",".join),
}
REQUESTS = st.one_of(
    st.builds(protocol.Grant, cgroup=st.sampled_from(["/a", "/é b/c"]), **LEASE),
    st.builds(protocol.Run, uid=UIDS, **LEASE),
    st.builds(Prolog, uid=UIDS, **JOB),
    st.builds(Epilog, **JOB),
    st.builds(HealthCheck, **NODE),
    st.builds(protocol.Release, NAMES),
    st.builds(protocol.Finish, st.integers(1, 2**64 - 1)),
    st.builds(protocol.QuarantineGpu, TEXT, TEXT.map("why {}".format)),
    st.builds(protocol.ResumeGpu, TEXT),
    st.sampled_from([protocol.Status(), protocol.Reload(), FenceJob()]),
)
REPLIES = st.dictionaries(
    st.sampled_from(["problem", "name", "gpus"]), st.none() | TEXT | st.lists(UIDS, max_size=3)
)
REQUEST_LINES = REQUESTS.map(protocol.encode_request).map(bytes.decode)
REPLY_LINES = st.one_of(
    st.builds(protocol.Status().encode_reply, REPLIES),
    st.builds(protocol.encode_refusal, TEXT.map("no {}".format)),
).map(bytes.decode)


def decode(line):
    kinds = [protocol.Grant, protocol.Run, protocol.Release, protocol.Finish, protocol.Status]
    kinds += (protocol.QuarantineGpu, protocol.ResumeGpu, protocol.Reload)
    return protocol.decode_request(line, [*kinds, FenceJob, Prolog, Epilog, HealthCheck])


def spoiled(lines):
    return damaged(lines) | damaged_json(lines.map(json.loads)).map(json.dumps)


def hook_hears(line):
    with (
        mock.patch.object(link, "send"),
        mock.patch.object(link, "_await_reply", return_value=line),
    ):
        return link.ask("slurm-health", 0, math.inf)


@pytest.fixture(scope="module", autouse=True)
def run_directory(scratch):
    with mock.patch.object(link, "RUN", scratch):
        yield


@given(REQUESTS)
def test_a_request_arrives_as_it_was_sent(request_):
    line = protocol.encode_request(request_)
    assert line.count(b"\n") == 1 and decode(line) == request_


@given(spoiled(REQUEST_LINES))
@example(DEEP)
@example(f'{{"version": 1, "op": "finish", "cgroup_id": {HUGE_NUMBER}}}')
def test_a_damaged_request_is_refused_or_means_what_it_says(line):
    with promptly(ProtocolError):
        request = decode(raw(line))
        said = {key: value for key, value in json.loads(line).items() if key in asdict(request)}
        assert type(request)(**said) == request
        assert decode(protocol.encode_request(request)) == request


@given(REPLIES, st.integers(0, 3))
def test_a_reply_arrives_as_it_was_sent(reply, heartbeats):
    line = protocol.HEARTBEAT * heartbeats + protocol.Status().encode_reply(reply)
    assert protocol.decode_reply(line) == reply and hook_hears(line).items() >= reply.items()


@given(st.text(min_size=1).map(printable))
def test_a_refusal_arrives_as_it_was_sent(reason):
    for read, kind in ((protocol.decode_reply, RefusedError), (hook_hears, link.LinkError)):
        with pytest.raises(kind) as caught:
            read(protocol.encode_refusal(reason))
        assert str(caught.value) == reason


@given(spoiled(REPLY_LINES))
def test_the_cli_takes_no_damaged_reply_for_a_yes(line):
    try:
        with promptly():
            protocol.decode_reply(raw(line))
    except (ProtocolError, RefusedError) as error:
        assert str(error).isprintable()
    else:
        assert json.loads(line)["ok"]


@given(spoiled(REPLY_LINES))
@example("[]")
@example(DEEP)
@example('{"ok": "no"}')
@example('{"ok": false, "error": "a\\n\\u0000"}')
def test_a_hook_takes_no_damaged_reply_for_a_yes(line):
    with promptly(link.LinkError):
        hook_hears(raw(line))
        assert json.loads(raw(line))["ok"] is True
