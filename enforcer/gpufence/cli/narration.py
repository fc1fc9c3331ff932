"""Narrates the demo. Every cell comes from an open(2), and the exit code from the cells."""

from rich.console import Console
from rich.text import Text

from ..sim.demo import Demo, Grid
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

    demo.kill_daemon()
    crashed = demo.grid()
    _show(screen, demo, "After kill -9 of the daemon: the guard stays in the kernel", crashed)

    everything = set(range(len(demo.gpus)))
    own = {actor: set(actor.gpus) for actor in before}
    screen.print()
    if all(opened == everything for opened in before.values()) and after == crashed == own:
        screen.print("With the guard, each job opened its own GPUs and nobody opened another's.")
        return 0
    screen.print("These grids are not what gpufence promises. Please report it.", style="bold red")
    return 1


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
    screen.print()
    screen.print(title, style="bold")
    screen.print(table)
