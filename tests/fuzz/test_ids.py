"""The names of GPUs."""

import re

from hypothesis import given
from hypothesis import strategies as st

from gpufence import gpulist
from gpufence.errors import RefusedError
from gpufence.gpu import pci_address

from .damage import damaged, promptly
from .gpus import NODE, names

NAMED = st.sampled_from([(name, gpu) for gpu in NODE for name in names(gpu)])
CASES = st.sampled_from([str.lower, str.upper, str.title])
CHOICES = st.lists(st.sampled_from(NODE), min_size=1, unique=True)


def is_named(gpu, entry):
    """More lenient than the parser, and written another way."""
    entry = entry.strip().lower()
    if gpu.mig and entry.count("/") == 2:
        parent, *ids = entry.removeprefix("mig-").split("/")
        relatives = [each for each in NODE if each.address == gpu.address]
        is_there = any(is_named(each, parent) for each in relatives)
        return is_there and tuple(map(int, ids)) == gpu.mig[1:]
    unpadded = {re.sub(r"(?<!\d)0+", "", name) for name in [*names(gpu), gpu.address]}
    uuid, start = (text.lower().removeprefix("gpu-") for text in (gpu.uuid or "", entry))
    return re.sub(r"(?<!\d)0+", "", entry) in unpadded or (start != "" and uuid.startswith(start))


@given(st.lists(NAMED, min_size=1), CASES, st.sampled_from([",", ", ", " ,\t"]))
def test_a_list_gives_its_gpus_once_each_in_the_nodes_order(named, case, comma):
    text = comma.join(case(name) for name, _ in named)
    wanted = {gpu for _, gpu in named}
    assert gpulist.resolve_list(text, NODE) == tuple(gpu for gpu in NODE if gpu in wanted)


@given(damaged(st.lists(NAMED.map(lambda each: each[0]), min_size=1, max_size=3).map(",".join)))
def test_a_damaged_list_gives_no_gpu_that_it_does_not_name(text):
    with promptly(RefusedError):
        # Each entry takes a search, and a request has room for only so many.
        text = text[: 16 * 1024]
        for gpu in gpulist.resolve_list(text, NODE):
            assert any(is_named(gpu, entry) for entry in set(text.split(",")))


@given(CHOICES)
def test_what_a_job_is_told_names_its_gpus_again(chosen):
    chosen = gpulist.in_pci_order(chosen, NODE)
    if nvidia := tuple(gpu for gpu in chosen if not gpu.amd):
        assert gpulist.resolve_list(gpulist.variables(chosen, "uuid")[gpulist.CUDA], NODE) == nvidia


@given(
    st.tuples(*(st.integers(0, most) for most in (2**32 - 1, 255, 31, 7))), st.integers(1, 8), CASES
)
def test_a_pci_address_of_any_width_and_case(parts, width, case):
    assert pci_address(case("{:0{w}x}:{:02x}:{:02x}.{}".format(*parts, w=width))) == parts


@given(damaged(st.just("0000:c1:00.0")))
def test_a_damaged_pci_address_is_none_or_says_the_same(text):
    with promptly():
        if parts := pci_address(text):
            assert "{:08x}:{:02x}:{:02x}.{}".format(*parts).endswith(text.lower())
