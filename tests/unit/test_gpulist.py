import contextlib
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufence.errors import RefusedError
from gpufence.gpulist import resolve_list, visible_devices
from support.node import UUIDS

from .gpus import GPUS


@pytest.mark.parametrize(
    "spelling",
    [
        *("1", " 1 ", "CUDA1", "cuda1", "/dev/nvidia3", "nvidia3", "NVIDIA3"),
        *(UUIDS[1], UUIDS[1].upper(), UUIDS[1][4:], "GPU-b1223334", "gpu-B", "b1223334"),
        *("0000:41:00.0", "00000000:41:00.0", "41:00.0", "1,nvidia3,GPU-b1"),
    ],
)
def test_every_spelling_of_one_gpu(spelling):
    assert resolve_list(spelling, GPUS) == (GPUS[1],)


def test_none_and_order():
    assert resolve_list("None", GPUS) == ()
    assert resolve_list("3, 0", GPUS) == (GPUS[0], GPUS[3])


@pytest.mark.parametrize(
    "entry",
    ["4", "-1", "0-1", "nvidia4", "nvidiactl", "GPU-", "GPU-e", "0001:41:00.0", "all", "\u0661"],
)
def test_an_unknown_entry_is_refused_by_name(entry):
    with pytest.raises(RefusedError, match=f"unknown GPU '{entry}'"):
        resolve_list(f"0,{entry}", GPUS)


@pytest.mark.parametrize("text", ["", ",", "0,,1", "none,0"])
def test_a_malformed_list(text):
    with pytest.raises(RefusedError):
        resolve_list(text, GPUS)


def test_an_ambiguous_prefix_names_the_candidates():
    twins = [GPUS[0], replace(GPUS[1], uuid=UUIDS[0].replace("a02", "a0f"))]
    with pytest.raises(RefusedError, match=r"ambiguous GPU 'GPU-a0'.*GPU 0.*GPU 1"):
        resolve_list("GPU-a0", twins)


def test_a_mistyped_index_is_not_taken_for_a_uuid():
    gpus = [replace(GPUS[0], uuid=UUIDS[0].replace("a022", "7022"))]
    with pytest.raises(RefusedError, match="unknown GPU '7'"):
        resolve_list("7", gpus)


def test_visible_devices_fall_back_on_integers_without_a_uuid():
    assert visible_devices([GPUS[2], replace(GPUS[3], uuid=None)], "uuid") == "0,1"


@given(st.text() | st.text("0123456789abcGPU-,:./nvidia"))
def test_any_text_gives_gpus_or_a_refusal(text):
    with contextlib.suppress(RefusedError):
        assert set(resolve_list(text, GPUS)) <= set(GPUS)
