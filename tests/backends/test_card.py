"""The cases that scripts/check_gpu.sh gives a card first, and runs under its sanitizers.

Each takes another way through the CUDA kernels. A loop that only a full card repeats needs rows in
proportion to its multiprocessors.
"""

import os

import jax
import pytest

from tests.support import forms, harness
from tests.support.forms import ADA_LN, ALONE, FUSED, PRE_NORM, RMS, SUM, USUAL
from tests.support.implementations import on
from tests.support.oracle import BF16, F16, F32

pytestmark = [on("cuda", "gpu_jnp"), pytest.mark.slow]


def multiprocessors():
    stand_ins = int(os.environ.get("FAKE_CUDA_MULTIPROCESSORS", 5))
    return jax.devices()[0].core_count if jax.default_backend() == "gpu" else stand_ins


# The rows for each multiprocessor, the width, the dtypes of x and gx, the arrays, and the options.
CASES = {
    # A block has 128 teams at this width, and flushes its sums when each has had 64 rows.
    "the staged backward flushes twice": (128 * 64 + 200, 8, (BF16, BF16), {}, {}),
    # A block has one row at this width, and no multiprocessor holds more than 32 blocks.
    "the forward starts blocks in turns": (34, 2048, (F32, BF16), USUAL, {}),
    "the forward prefetches": (34, 520, (BF16, BF16), {}, {}),
    "teams of one warp, with every sum": (9, 776, (F32, F32), FUSED, SUM),
    "many turns through two stages": (5, 4200, (BF16, BF16), USUAL, {}),
    "pre-norm": (3, 1024, (F32, BF16), {}, PRE_NORM),
    "from the output": (3, 512, (F32, F16), {}, {"save": "output"}),
    "unaligned rows": (2, 1001, (F16, F16), USUAL, RMS),
    "sums in shared memory": (1, 12288, (BF16, BF16), {}, {}),
    "rows in tiles": (1, 16392, (F32, F32), {}, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_each_way_through_the_kernels(implementation, name):
    rows, width, dtypes, arrays, options = CASES[name]
    case, dy = forms.inputs((rows * multiprocessors() + 3, width), arrays, *dtypes)
    harness.check(implementation, case, forms.cotangents(dy, **options), **options)


def test_no_branch(implementation):
    harness.check(implementation, *forms.inputs((67, 96), {}, y_dtype=BF16, **ALONE), dtype=BF16)


def test_parameters_for_each_example(implementation):
    harness.check(implementation, *forms.inputs((5, 33, 264), ADA_LN), feature_ndim=1)
