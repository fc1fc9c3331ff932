"""The manual's recipes for an MPS server. The stand-in holds its GPU as the job's user."""

from support.guest import eventually
from support.node import GPUFENCE, PROBE, opened

GRES = {"gres": "Name=gpu File=/dev/nvidia[3,1]\nName=mps Count=100 File=/dev/nvidia1"}
SERVER = f"{PROBE}; echo server=$$; exec 9<>$1; exec sleep 600"


def test_case_64_a_server_from_prolog_is_named_and_both_recipes_work(cluster, n1):
    server = cluster.script("server", SERVER)
    as_alice = ("setpriv", "--reuid=alice", "--regid=alice", "--clear-groups", server)
    prolog = cluster.script(
        "prolog", f"{' '.join(as_alice)} /dev/nvidia1 >>/run/from-prolog 2>&1 || true"
    )
    cluster.set_up(f"Prolog={prolog}", offer="gpu:2,mps:100", **GRES).launch()
    job = cluster.submit("pause 1", "--gres=mps:50").paused()
    assert opened(n1.read("/run/from-prolog")) == [set()]
    finding = n1.check("verify", "--job", job.id, code=1)["found"]["denied-outside-job"]
    assert "slurmd.service" in finding["message"] and "containers.md" in finding["fix"]

    shared = n1.start(
        GPUFENCE, "run", "--share", "--gpus=nvidia1", "--name=mps", "--", *as_alice, "/dev/nvidia1"
    )
    assert opened(shared.await_output("server=").stdout) == [{1}]
    job.resume().finished()
    assert cluster.submit("$report", "--gres=mps:50").finished().reports == [({1}, "0")]

    script = f"setsid {server} /dev/nvidia3 & until [ -e /proc/$!/fd/9 ]; do sleep 0.1; done"
    own = cluster.submit(script, "--gres=gpu:1", user="bob").finished()
    assert opened(own.output) == [{3}]
    eventually(lambda: list(n1.leases()) == ["mps"], "the jobs' leases to end")
    assert not n1.processes_of("bob") and shared.running
    assert n1.findings() == {} and n1.drain_reason is None
    n1.release("mps")
