"""Malformed requests, and who may ask for what."""

import json

from support.callers import exchange
from support.node import UIDS, one_line


def test_malformed_requests_get_one_line_and_change_nothing(node):
    before = node.status()
    for message, words in [
        (b"\n", "not a line of JSON"),
        (b"\xff\x00\n", "not a line of JSON"),
        (b"[" * 10000 + b"\n", "not a line of JSON"),
        (b"[]\n", "not a JSON object"),
        (b'{"op": "status"}\n', "protocol version None"),
        (b'{"version": 2, "op": "status"}\n', "protocol version 2"),
        (b'{"version": 1, "op": "format"}\n', "unknown op 'format'"),
        (b'{"version": 1, "op": "release"}\n', "needs the field 'name'"),
        (b'{"version": 1, "op": "release", "name": 1}\n', "name must be"),
        (
            b'{"version": 1, "op": "grant", "name": "a", "gpus": "0", "cgroup": "/\\u0000"}\n',
            "path",
        ),
        (b"x" * 20000, "longer than 16384 bytes"),
        (b'{"version": 1', "no complete line"),
    ]:
        reply = json.loads(node.call(exchange, message))
        assert (reply["version"], reply["ok"]) == (1, False)
        assert words in reply["error"] and "\n" not in reply["error"]
    assert node.status() | {"totals": None} == before | {"totals": None}
    assert "Traceback" not in node.daemon.peek().stderr


def test_only_root_grants_and_releases(node):
    node.grant("a", "0")
    mine = node.cgroup("/mine")
    grant = ("grant", "--cgroup", mine, "--gpus", "1", "--name", "b")
    for user in ("alice", "condor"):
        assert "only root" in one_line(node.gpufence(*grant, user=user))
        assert "only root" in one_line(node.gpufence("release", "a", user=user))
        assert "only root" in one_line(node.gpufence("disarm", user=user))
    assert list(node.leases()) == ["a"] and node.opens(cgroup=mine) == set()


def test_the_request_to_fence_a_job_can_claim_nothing(node):
    claim = b'{"version": 1, "op": "fence-htcondor-job", "slot": "slot1_1"}\n'
    assert "takes no field 'slot'" in node.call(exchange, claim, UIDS["alice"])


def test_a_user_sees_the_nodes_health_and_only_their_own_lease(node):
    for name, gpu in (("alice", "0"), ("bob", "1")):
        node.sh(f"chown {name} /sys/fs/cgroup{node.cgroup(f'/jobs/{name}')}")
        node.grant(name, gpu)
    status = node.status(user="alice")
    assert [gpu["state"] for gpu in status["gpus"]] == ["leased", "leased", "free", "free"]
    assert [lease["name"] for lease in status["leases"]] == ["alice"]
    assert "bob" not in json.dumps(status)
    assert node.run("cat", "/run/gpufence/ledger.json", user="alice").returncode != 0
