"""The delta rule's Triton kernels. Without a GPU they run under Triton's interpreter; `test_triton` compiles them."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from recall import StateFormat, delta_scan
from recall.errors import NumericalError
from recall.state.formats import FP32, S16
from tests.kernels.cases import OPTIONS, SQ, delta_inputs, random_case, require_agreement, require_any_split

pytest.importorskip("triton", reason="Triton is built for Linux only")
# The interpreter computes in NumPy, which warns where a GPU silently makes inf or NaN.
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered:RuntimeWarning")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ODD = StateFormat(3, 9, 2)
FORMATS = [S16, FP32, StateFormat(14, 0, 0), StateFormat(0, 13, 1), StateFormat(0, 0, 14)]
FORMATS += [replace(ODD, **options) for options in OPTIONS]


@pytest.mark.parametrize(("format", "kda"), [(x, i % 2 == 1) for i, x in enumerate(FORMATS)], ids=str)
def test_every_format_matches_the_reference(format, kda):
    require_agreement(delta_inputs(1, 3, 1, 5, 1, 14, kda=kda), format, "triton", DEVICE)


@pytest.mark.parametrize(
    ("shape", "format", "kda"),
    [
        ((2, 2, 1, 20, 1, 128), SQ, True),
        ((1, 2, 4, 2, 2, 100), FP32, False),
    ],
    ids=["sequences and blocks", "groups, and every bit of a long sum"],
)
def test_shapes(shape, format, kda):
    require_agreement(delta_inputs(*shape, kda=kda), format, "triton", DEVICE)


@pytest.mark.parametrize(("format", "kda"), [(S16, True), (ODD, False), (FORMATS[-1], True)], ids=str)
def test_splitting_and_decoding_on_the_packed_cache_change_no_bit(format, kda):
    given = [x.to(DEVICE) for x in delta_inputs(1, 3, 1, 4, 1, 14, kda=kda)]
    require_any_split(given, format, random.Random(str(format)), "triton")


@pytest.mark.parametrize("format", [ODD, S16], ids=str)
@pytest.mark.parametrize(("token", "value"), [(0, 1e10), (1, 1e10), (0, float("nan"))])
def test_overflow_is_an_error(format, token, value):
    v, *rest = (x.to(DEVICE) for x in delta_inputs(1, 2, 1, 4, 1, 14))
    v[0, token, 0, 3] = value
    with pytest.raises(NumericalError, match="overflowed FP16"):
        delta_scan(v, *rest, format, backend="triton")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_on_a_gpu(seed):
    require_agreement(*random_case(seed, partial(delta_inputs, kda=seed % 2)), "triton", "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("kda", [False, True])
@pytest.mark.parametrize("format", [SQ, S16, FP32], ids=str)
def test_a_deployed_shape_on_a_gpu(format, kda):
    require_agreement(delta_inputs(1, 70, 32, 128, 16, 128, kda=kda), format, "triton", "cuda")
