"""Narrates the demo. Every cell comes from an open(2), and the exit code from the cells."""

from rich.console import Console
from rich.text import Text

from ..sim.demo import CAST, GRACE_SECONDS, Demo, Grid
from . import views


def present() -> int:
    screen, demo = views.console(), Demo()
    screen.print(f"A simulated node with {len(demo.gpus)} GPUs. Each cell is a real open(2) by an")
    screen.print("unprivileged process, decided by this machine's kernel.")

    before = demo.grid()
    _show(screen, demo, "Before the guard: CUDA_VISIBLE_DEVICES is only a request", before)

    screen.print()
    for command in demo.fence_jobs():
        screen.print(f"# {command}", style="dim")
    after = demo.grid()
    _show(screen, demo, "After the guard: the same processes try again", after)

    verdicts = [
        all(opened == set(range(len(demo.gpus))) for opened in before.values()),
        _is_as_given(after),
        _tell_double_allocation(screen, demo),
        _tell_preemption(screen, demo),
    ]

    demo.kill_daemon()
    crashed = demo.grid()
    _show(screen, demo, "After kill -9 of the daemon: the guard stays in the kernel", crashed)

    screen.print()
    if all(verdicts) and _is_as_given(crashed):
        screen.print("With the guard, each job opened its own GPUs and nobody opened another's.")
        return 0
    screen.print("This is not what gpufence promises. Please report it.", style="bold red")
    return 1


def _is_as_given(grid: Grid) -> bool:
    return all(opened == set(actor.gpus) for actor, opened in grid.items())


def _tell_double_allocation(screen: Console, demo: Demo) -> bool:
    holder = CAST[0]
    refusal = demo.allocate_twice(holder)
    is_untouched = demo.grid()[holder] == set(holder.gpus)
    _heading(screen, f"A double allocation: job d is given a GPU of {holder.label}")
    screen.print(f"# {refusal.command}", style="dim")
    screen.print(refusal.message or "It was granted.")
    screen.print(f"Job {holder.job} {'keeps' if is_untouched else 'LOST'} its GPUs.")
    return refusal.message is not None and is_untouched


def _tell_preemption(screen: Console, demo: Demo) -> bool:
    victim = CAST[1]
    outcome = demo.preempt(victim)
    _heading(screen, f"A preemption: {victim.label} holds its GPU open, and ignores SIGTERM")
    screen.print(f"# {outcome.command}", style="dim")
    heard = "got SIGTERM" if outcome.victim_got_sigterm else "got NO SIGTERM"
    screen.print(f"Job {victim.job} {heard}, with {GRACE_SECONDS} s of grace.")
    state = "STILL ALIVE" if outcome.victim_was_alive else "dead"
    opened = ",".join(map(str, sorted(outcome.newcomer_opened))) or "none"
    screen.print(
        f"After {outcome.seconds:.1f} s job e ran, found job {victim.job} {state}, "
        f"and could open GPU {opened}."
    )
    is_clean = outcome.victim_got_sigterm and not outcome.victim_was_alive
    return is_clean and outcome.newcomer_opened == set(victim.gpus)


def _heading(screen: Console, title: str) -> None:
    screen.print()
    screen.print(title, style="bold")


def _show(screen: Console, demo: Demo, title: str, grid: Grid) -> None:
    table = views.table("", "Given", *(f"GPU {gpu.index}\nnvidia{gpu.minor}" for gpu in demo.gpus))
    for actor, opened in grid.items():
        cells = [
            Text("TAKES", "bold red")
            if index in opened and index not in actor.gpus
            else views.verdict(index in opened)
            for index in range(len(demo.gpus))
        ]
        table.add_row(actor.label, ",".join(map(str, actor.gpus)) or "none", *cells)
    _heading(screen, title)
    screen.print(table)
