"""What `make wheel deb rpm` has built."""

from .node import TESTS

CHECKOUT = TESTS.parent
PACKAGED = "/usr/bin/gpufence"
HOOKS = "/usr/libexec/gpufence"


def built(pattern):
    found = list((CHECKOUT / "dist").glob(f"gpufence{pattern}"))
    assert len(found) == 1, f"dist has {len(found)} of {pattern}: run `make test-all`"
    return found[0]
