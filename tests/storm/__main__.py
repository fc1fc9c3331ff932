import secrets
import sys
from pathlib import Path

import click

from .launch import storm


@click.command()
@click.option("--seed", type=int, help="It fixes what is asked for, and not the kernel's timing.")
@click.option("--leases", default=10_000, show_default=True)
@click.option("--log", type=click.Path(path_type=Path), help="Where to keep the daemon's log.")
def main(seed, leases, log):
    """Run jobs under faults on a simulated node. Exit with 1 at the first broken promise."""
    seed = secrets.randbelow(10**6) if seed is None else seed
    print(f"seed {seed}, {leases} leases", flush=True)
    report = storm(seed, leases)
    if log:
        log.write_text(report["log"])
    for name, count in sorted(report["counts"].items()):
        print(f"{count:8} {name}")
    for each in report["usage"]:
        print(
            "after {leases} leases: {megabytes:.1f} MiB, {descriptors} descriptors".format(**each)
        )
    print(f"after {report['seconds']:.0f} s: {report['violation'] or 'no violation'}")
    sys.exit(bool(report["violation"]))


main()
