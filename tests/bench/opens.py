"""What a device program adds to each open(2)."""

import os
from statistics import median

from gpufence.paths import PINS
from gpufence_bpf import syscalls
from gpufence_bpf.asm import Label, Register, Size, assemble, compute, jump_if, leave, load, move
from support.node import GPUFENCE, MINORS, Node
from support.programs import major

from . import Row, in_turns, ratio, scaled, times

JOB = "/system.slice/scheduler.service/job"
GPU = f"/dev/nvidia{MINORS[0]}"
OPENS = 20_000
TARGETS = {"/dev/null": ("`/dev/null`", 1.05), GPU: ("a leased GPU", 1.15)}


def measure(scale):
    with Node() as node:
        loop = node.compile("bench/open_loop.c")
        node.start_daemon()
        node.output(GPUFENCE, "grant", "--cgroup", node.cgroup(JOB), "--gpus", "0", "--name", "a")
        node.stop_daemon()
        guard, rule_list = node.call(_hold_guard), node.call(_load_rule_list)
        node.output(GPUFENCE, "disarm")

        def under(program, *command):
            link = program and node.call(_attach, program)
            try:
                return node.run(*command, user="alice", cgroup=JOB)
            finally:
                if link:
                    node.call(_detach, link)

        neighbours = [
            under(p, loop, "/dev/nvidia0", 1).returncode for p in (None, guard, rule_list)
        ]
        assert neighbours == [0, 1, 1], "the programs are not in effect"

        for file, (name, target) in TARGETS.items():

            def timed(program, file=file):
                return lambda: float(under(program, loop, file, OPENS).stdout)

            ns = in_turns(
                scaled(100, scale), bare=timed(None), guard=timed(guard), runc=timed(rule_list)
            )
            ours, theirs = (ratio(ns[each], ns["bare"]) for each in ("guard", "runc"))
            yield Row(
                f"Open of {name}",
                f"{times(ours)} of no program's {median(ns['bare']):.0f} ns; "
                f"a runc-style list {times(theirs)}",
                f"at most {times(target)}",
                ours <= target,
            )


def _hold_guard():
    """With its maps, it outlives disarm."""
    with syscalls.closing(syscalls.open_pinned(PINS / "guard")) as link:
        return syscalls.program_open(syscalls.link_info(link).program_id)


def _attach(program):
    with syscalls.closing(os.open("/sys/fs/cgroup", os.O_DIRECTORY)) as root:
        return syscalls.link_create(program, root)


def _detach(link):
    with syscalls.closing(link):
        syscalls.link_detach(link)


def _load_rule_list():
    """One block of comparisons for each device of a container with one GPU, in numerical order."""
    usual = [(1, 3), (1, 5), (1, 7), (1, 8), (1, 9), (5, 0), (5, 2), (10, 200)]
    r0, r1, r2, r3, r4, r5 = list(Register)[:6]
    lines = [load(Size.U32, r2, r1, 0), move(r3, r2), compute(r2, "&=", 0xFFFF)]
    lines += [compute(r3, ">>=", 16), load(Size.U32, r4, r1, 4), load(Size.U32, r5, r1, 8)]
    lines += [move(r0, 1), jump_if(r3, "==", 1, "out")]  # mknod
    for number, device in enumerate([*usual, (major(), MINORS[0]), (major(), 255)]):
        following = f"after_{number}"
        lines += [jump_if(r2, "!=", 2, following), jump_if(r4, "!=", device[0], following)]
        lines += [jump_if(r5, "==", device[1], "out"), Label(following)]
    lines += [move(r0, 0), Label("out"), leave()]
    return syscalls.program_load("rule_list", assemble(lines, {}))
