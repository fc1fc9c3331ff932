"""Runs every scenario in every set-up, and prints the table of docs/comparison.md."""

import contextlib
import sys

from . import table
from .catalogue import SET_UPS, run

TRIES_OF_A_RACE = 10


def main():
    results, versions = {}, {}
    with contextlib.redirect_stdout(sys.stderr):  # progress, and the logs after a failure
        for set_up in SET_UPS:
            versions[set_up.scheduler.name], results[set_up.title] = run(set_up, TRIES_OF_A_RACE)
    print(table.render(results), table.headline(results), table.versions(versions), sep="\n\n")


if __name__ == "__main__":
    main()
