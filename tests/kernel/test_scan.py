"""What the two scans find, and what can and cannot stop them."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from unittest import mock

import pytest

from gpufence.errors import NodeError
from gpufence.scan import child, kernel, procfs
from gpufence_bpf.parked import ParkedFiles
from support import holders
from support.faults import lock_own_mappings
from support.holders import GPU, ZERO, device_of, scan, scanner_for, start, without_iterators
from support.node import GPUFENCE, one_line, until

FREE = ["free"] * 4

either_scan = pytest.mark.parametrize("method", ["iterators", "proc"])

# Each process notes what it has, so that both scans are compared with the truth.
RANDOM_TREE = """
import json, sys
def grow(seed, depth, opened, mapped):
    dice = random.Random(seed)
    for fd in [fd for fd in opened if dice.random() < 0.6]:
        os.close(fd); del opened[fd]
    for _ in range(dice.randrange(3)):
        path = dice.choice(["/dev/nvidia0", "/dev/nvidia1", "/dev/nvidia2", "/dev/nvidiactl"])
        if dice.random() < 0.3: hold(path, os.O_PATH)
        else: opened[hold(path)] = path
        fill_table(dice.choice([0, 0, 3, 300]))
    if dice.random() < 0.1:
        map_zero(); mapped = ["/dev/zero"]
    for number in range(dice.randrange(2, 4) if depth else 0):
        reader, writer = os.pipe()
        if os.fork() == 0:
            os.close(reader); kept[:] = [writer]
            grow(f"{seed}/{number}", depth - 1, opened, mapped)
        os.close(writer); os.read(reader, 1); os.close(reader)
    has = [*opened.values(), *mapped]
    if dice.random() < 0.2:
        done = threading.Event(); has.append("/dev/nvidia3")
        in_thread(lambda: libc.unshare(0x400), lambda: hold("/dev/nvidia3"), done.set, libc.pause)
        done.wait()
    def finish():
        os.write(1, json.dumps([os.getpid(), has]).encode() + b"\\n")
        os.write(kept[0], b"x") if kept else print("ready", flush=True)
        time.sleep(600)
    if dice.random() < 0.15: lose_leader(dice.choice(THREADS), finish)
    finish()
"""


@either_scan
@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("hold('/dev/pts/2'); rest()", "gpu"),
        ("in_thread(lambda: libc.unshare(0x400), hold, rest)", "gpu"),  # CLONE_FILES
        ("lose_leader(0, hold, rest)", "gpu"),
        ("map_zero(); rest()", "zero"),
        ("lose_leader(0, map_zero, rest)", "zero"),
        ("hold(flags=os.O_PATH); rest()", None),
        ("hold('/dev/nvidiactl'); rest()", None),
    ],
    ids=["renamed", "thread", "no-leader", "mapping", "mapping-no-leader", "o-path", "shared-node"],
)
def test_what_the_scan_takes_for_a_holder(bare, method, program, expected):
    devices = {"gpu": device_of(bare), "zero": ZERO}
    process = start(bare, program)
    found = bare.call(scan, method, set(devices.values()))
    assert found == ({process.pid: (devices[expected],)} if expected else {})


@pytest.mark.parametrize(("seed", "threads"), [(1, [0, 1]), (2, [0, 1]), (3, [2, 30]), (4, [30])])
def test_both_scans_find_exactly_what_a_random_tree_holds(bare, seed, threads):
    tree = start(bare, f"{RANDOM_TREE}\nTHREADS = {threads}; grow({seed}, 4, {{}}, [])")
    names = [*(f"/dev/nvidia{minor}" for minor in range(4)), "/dev/zero"]
    devices = {name: device_of(bare, name) for name in names}
    notes = dict(map(json.loads, tree.peek().stdout.splitlines()[:-1]))
    truth = {pid: {devices[name] for name in has if name in devices} for pid, has in notes.items()}
    truth = {pid: tuple(sorted(held)) for pid, held in truth.items() if held}
    assert len(truth) > 10 and len(set(truth.values())) > 3
    assert bare.call(scan, "iterators", set(devices.values())) == truth
    assert bare.call(scan, "proc", set(devices.values())) == truth


PARKED = {
    "stream": "in_socket(hold())",
    "datagram": "in_socket(hold(), socket.SOCK_DGRAM)",
    "far-back": "in_socket(hold(), behind=100)",
    "not-accepted": "in_connection(hold())",
    "socket-in-socket": "in_socket(in_connection(in_socket(hold())))",
    "ring": "in_ring(hold(), behind=1000)",
    "mapped-ring": "only_mapped(in_ring(hold()))",
    "no-leader": "in_socket(hold()); lose_leader(30, rest)",
}


def test_a_descriptor_that_is_in_no_table_is_found(bare):
    wanted = {device_of(bare)}
    pids = {name: start(bare, f"{program}; rest()").pid for name, program in PARKED.items()}
    start(bare, "in_socket(hold(flags=os.O_PATH)); in_ring(hold('/dev/nvidia3')); rest()")
    assert bare.call(scan, "proc", wanted) == {}
    found = bare.call(scan, "iterators", wanted)
    if not bare.call(sees_mappings):
        del pids["mapped-ring"]
    assert {name: found.pop(pid, None) for name, pid in pids.items()} == dict.fromkeys(
        pids, tuple(wanted)
    )
    assert not found


def sees_mappings():
    return kernel.KernelScan().has_mappings


def test_a_device_is_found_after_more_records_than_one_read_takes(bare):
    program = "fill_table(5000, '/dev/null'); map_file('/dev/full'); hold(); map_zero()\n"
    swept = start(bare, f"{program}rest()")
    wanted = tuple(sorted({device_of(bare), ZERO}))
    assert bare.call(scan, "iterators", wanted) == {swept.pid: wanted}
    picked = start(bare, f"{program}map_file('/dev/zero', 5000); lose_leader(30, rest)")
    assert bare.call(scan, "iterators", wanted) == {swept.pid: wanted, picked.pid: wanted}


def test_case_54_a_descriptor_in_flight_quarantines_its_gpu_and_names_the_receiver(node):
    login = start(
        node,
        """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); inbox.bind("\\0inbox"); os.setuid(61002)
print("ready", flush=True); signal.sigwait([signal.SIGUSR1])
[fd] = socket.recv_fds(inbox, 1, 1)[1]; os.write(fd, b"x"); print("it still works")
""",
    )
    sends = "link = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); link.connect('\\0inbox')\n"
    start(node, f"{sends}send(link, hold()); rest()", cgroup=node.grant("a", "0,1"))
    complaint = one_line(node.gpufence("release", "a"))
    assert f"pid {login.pid} (python" in complaint and "waits in a socket" in complaint
    assert node.states() == ["quarantined", *FREE[1:]]
    assert "waits in a socket" in node.check("verify")["found"]["holder-without-lease"]["message"]
    assert "parked" not in node.read("/run/gpufence/ledger.json")
    login.signal(signal.SIGUSR1)
    assert "it still works" in login.wait().stdout
    until(lambda: node.states() == FREE, "the GPU to return")


def scan_while_it_receives(pid, devices):
    real = ParkedFiles.inside

    def after_the_receiver(parked, container):
        if not os.path.exists("/run/received"):
            os.kill(pid, signal.SIGUSR1)
            until(lambda: os.path.exists("/run/received"), "the receiver")
        return real(parked, container)

    scanner = scanner_for("iterators")
    with mock.patch.object(ParkedFiles, "inside", after_the_receiver):
        return [each.process.pid for each in scanner.scan(devices) if each.devices]


@pytest.mark.parametrize("threads", [0, 30], ids=["swept", "read-alone"])
def test_a_descriptor_that_is_received_during_the_scan_is_found(bare, threads):
    program = f"""
inbox = socket.socket(fileno=in_socket(hold()))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
def receive():
    print("ready", flush=True); signal.sigwait([signal.SIGUSR1])
    socket.recv_fds(inbox, 1, 1); open("/run/received", "w"); time.sleep(600)
lose_leader({threads}, receive) if {threads} else receive()
"""
    receiver = start(bare, program)
    assert bare.call(scan_while_it_receives, receiver.pid, {device_of(bare)}) == [receiver.pid]


def scan_often(devices):
    scanner = scanner_for("iterators")
    return [holder for _ in range(50) for holder in scanner.scan(devices)]


def test_a_busy_socket_is_neither_a_holder_nor_unreadable(bare):
    start(
        bare,
        """
sender, receiver = socket.socketpair(); null = hold("/dev/null")
if os.fork() == 0:
    while True: os.close(*socket.recv_fds(receiver, 1, 1)[1])
print("ready", flush=True)
while True: socket.send_fds(sender, [b"x"], [null])
""",
    )
    assert bare.call(scan_often, {device_of(bare)}) == []


LARGE_JOB = """
fill_table(15000); map_file("/etc/passwd", 5000); hold("/dev/nvidia3")
for _ in range({workers} - 1):
    if os.fork() == 0: libc.pause()
rest()
"""


def test_case_50_a_large_healthy_job_does_not_touch_its_neighbours_handover(node):
    start(node, LARGE_JOB.format(workers=256), cgroup=node.grant("large", "1"))
    node.hold(GPU, cgroup=node.grant("a", "0"))
    node.release("a")
    assert node.states() == ["free", "leased", "free", "free"] and not node.status()["warnings"]


def scan_in_child(stall_seconds, devices, then_signal=None):
    async def run():
        scanner = child.ScannerChild()
        try:
            if then_signal:
                await scanner.scan([])
                scanner._child.send_signal(then_signal)
            return len(await scanner.scan([], devices)), scanner.cpu_seconds, scanner.method
        except NodeError as error:
            return str(error)
        finally:
            await scanner.stop()

    with mock.patch.object(child, "STALL_SECONDS", stall_seconds):
        return asyncio.run(run())


def test_case_50_a_scan_may_take_longer_than_it_may_stand_still(bare):
    without_iterators(bare)
    start(bare, LARGE_JOB.format(workers=32))
    found, cpu_seconds, method = bare.call(scan_in_child, 0.2, [device_of(bare, "/dev/nvidia3")])
    assert found == 32 and cpu_seconds > 0.2 and method.startswith("/proc")


def test_a_scan_that_stands_still_says_why(bare):
    complaint = bare.call(scan_in_child, 0.2, [ZERO], signal.SIGSTOP)
    assert complaint.endswith("has stood still for 0.2 s: it was stopped")


def tables_read(method, pid):
    """The threads of a process whose descriptors one scan reads. 0 is a sweep of all of them."""
    scanner = scanner_for(method)
    reader = kernel.KernelScan if method == "iterators" else procfs.ProcReader
    with mock.patch.object(
        reader, "descriptors", autospec=True, side_effect=reader.descriptors
    ) as spy:
        scanner.scan({ZERO})
    threads = [each.args[-1] if isinstance(each.args[-1], int) else 0 for each in spy.mock_calls]
    return [each for each in threads if not each or os.path.exists(f"/proc/{pid}/task/{each}")]


@either_scan
def test_case_51_threads_that_share_a_table_cost_one_reading_of_it(bare, method):
    if method == "proc":
        without_iterators(bare)
    bystander = start(bare, "fill_table(5000); lose_leader(1000, rest)")
    leader, one_thread = bare.call(tables_read, method, bystander.pid)
    assert leader == bystander.pid and one_thread
    bare.start_daemon()
    bare.output(GPUFENCE, "run", "--gpus", "0", "true")
    assert bare.states() == FREE


def starved_scan(method):
    scanner, core = scanner_for(method), {min(os.sched_getaffinity(0))}
    os.sched_setaffinity(0, core)
    with subprocess.Popen([sys.executable, "-Sc", "while True: pass"]) as rival:
        os.nice(15)
        try:
            return [(each.process.pid, each.devices, each.opaque) for each in scanner.scan({ZERO})]
        finally:
            rival.kill()


@either_scan
def test_case_52_a_starved_scan_misses_nothing(bare, method):
    holder = start(bare, "map_zero(); map_file('/etc/passwd', 60000); rest()")
    assert bare.call(starved_scan, method) == [(holder.pid, (ZERO,), False)]


def scan_with_one_stuck(pid, devices):
    real = procfs.ProcReader.mappings
    procfs.ProcReader.mappings = lambda reader, thread: (
        threading.Event().wait() if thread == pid else real(reader, thread)
    )
    scanner = holders.scanner_for("proc")
    scans = [scanner.scan(devices) for _ in range(3)]
    return {h.process.pid: (h.opaque, h.devices) for h in scans[-1]}, threading.active_count()


def test_a_process_that_stalls_the_scan_costs_one_thread_and_hides_no_other(bare):
    stuck, later = bare.hold("/dev/nvidia2"), bare.hold("/dev/nvidia3")
    major = device_of(bare)[0]
    found, threads = bare.call(scan_with_one_stuck, stuck.pid, {(major, 2), (major, 3)})
    assert found == {stuck.pid: (True, ((major, 2),)), later.pid: (False, ((major, 3),))}
    assert threads == 2


def test_a_process_that_cannot_be_read_holds_up_only_gpus_that_change_hands(node):
    node.grant("a", "0")
    node.grant("b", "1")
    bystander, mount = lock_own_mappings(node)
    release = node.start(GPUFENCE, "release", "a")
    until(lambda: f"all of pid {bystander.pid} " in str(node.status()["warnings"]), "a warning")
    node.grant("c", "2")
    assert node.states() == ["clearing", "leased", "leased", "free"]
    node.reload("[handover]\nkill_seconds = 0")
    complaint = one_line(node.gpufence("release", "b"))
    assert f"pid {bystander.pid} (python" in complaint and "cannot read all of" in complaint
    mount.let_go()
    assert release.wait().returncode == 0
    until(lambda: node.states() == ["free", "free", "leased", "free"], "the GPUs to return")


@pytest.mark.parametrize("words", ["BPF iterators", "/proc, because the kernel's type information"])
def test_doctor_says_which_scan_is_in_use(bare, words):
    if words.startswith("/proc"):
        without_iterators(bare)
    assert words in bare.run("env", GPUFENCE, "doctor").stdout  # afresh: see preloaded.py
    bare.start_daemon()
    assert bare.status()["scan"].startswith(words) and words in bare.gpufence("doctor").stdout
