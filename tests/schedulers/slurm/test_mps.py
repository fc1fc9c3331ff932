"""The manual's recipes for an MPS server. The stand-in holds its GPU as the job's user."""

import signal

from support.node import ALL, GPUFENCE, PROBE, opened

GRES = "Name=gpu File=/dev/nvidia1\nName=mps Count=100"
SERVER = f"{PROBE}; exec 9<>/dev/nvidia1; echo serving; exec sleep 600"


def test_case_64_a_server_from_prolog_is_named_and_each_recipe_works(cluster, n1):
    server = cluster.script("server", SERVER)
    as_alice = ("setpriv", "--reuid=alice", "--regid=alice", "--clear-groups", server)
    prolog = cluster.script("prolog", f"{' '.join(as_alice)} >>/run/from-prolog 2>&1 || true")
    cluster.set_up(f"Prolog={prolog}", GRES, "gpu:1,mps:100").launch()
    job = cluster.submit("pause 1", "--gres=mps:50").paused()
    assert opened(n1.read("/run/from-prolog")) == [set()]
    finding = n1.check("verify", "--job", job.id, code=1)["found"]["denied-outside-job"]
    assert "slurmd.service" in finding["message"] and "containers.md" in finding["fix"]
    job.resume().finished()
    cluster.script("prolog", "true")

    shared = n1.start(GPUFENCE, "run", "--share", "--gpus=nvidia1", "--name=mps", *as_alice)
    assert opened(shared.await_output("serving").stdout) == [{1}]
    assert cluster.submit("$report", "--gres=mps:50").finished().reports == [({1}, "0")]
    assert shared.running and n1.findings() == {}
    n1.release("mps")

    service = n1.cgroup("/system.slice/nvidia-mps.service")
    n1.reload(f'exempt_cgroups = ["{service}"]')
    exempt = n1.start(*as_alice, cgroup=service)
    assert opened(exempt.await_output("serving").stdout) == [ALL]
    for kind in ("mps:50", "gpu:1"):
        assert cluster.submit("$report", f"--gres={kind}").finished().reports == [({1}, "0")]
    exempt.signal(signal.SIGKILL)

    script = f"setsid {server} & until [ -e /proc/$!/fd/9 ]; do sleep 0.1; done"
    assert opened(cluster.submit(script, "--gres=gpu:1", user="bob").finished().output) == [{1}]
    n1.await_no_lease()
    assert not n1.processes_of("bob") and n1.drain_reason is None
