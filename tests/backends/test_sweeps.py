"""Many shapes: through the installed module, or through a driver that compiles nothing for each."""

import itertools
import math

import jax
import pytest

from tests.support import driver, forms, harness, oracle
from tests.support.builds import build
from tests.support.forms import ALONE, FUSED, PRE_NORM, RMS, SUM, USUAL
from tests.support.harness import with_vjp
from tests.support.implementations import on
from tests.support.oracle import BF16, F16, F32, KERNEL_DTYPES

# Each side of a vector, an unrolled step, a tile and a chunk of a sum.
CPU_SHAPES = [(1, 1, 17), (2, 5, 31), (1, 67, 32), (3, 33, 70), (1, 3, 1025), (1, 17, 9001)]


def in_turn(shapes, *options):
    return [(*pair, *options) for pair in zip(shapes, itertools.cycle(KERNEL_DTYPES))]


# No branch, and each mix with a y that is narrower than x.
OTHER_FORMS = [
    ((2, 67, 32), (F32, F32), {}, ALONE),
    ((1, 35, 70), (BF16, BF16), {}, ALONE | RMS),
    ((1, 3, 9001), (F16, F16), {}, ALONE),
    ((1, 19, 264), (F32, F32), {}, ALONE | RMS | {"y_dtype": F16}),
    ((1, 3, 8200), (F32, F32), {}, ALONE | {"y_dtype": BF16}),
    ((2, 9, 36), (F32, F32), FUSED, {"y_dtype": BF16}),
    ((2, 9, 1032), (F32, BF16), USUAL, SUM | {"y_dtype": BF16}),
    ((1, 5, 72), (F32, F16), {}, {"y_dtype": F16}),
]
# The groups, rows and width; the dtypes of x and gx; the other arrays; and the options.
CPU_PROBLEMS = [
    *((shape, dtypes, {}, {}) for shape in CPU_SHAPES for dtypes in KERNEL_DTYPES),
    ((2, 601, 515), (F32, F16), {}, {}),  # Several slices for each group.
    ((300, 2, 1000), (BF16, BF16), {}, {}),  # Several groups for each task.
    ((1, 641, 2080), (F32, BF16), {}, {}),  # Streamed in strips, unless misaligned.
    ((2, 9, 70001), (BF16, BF16), {}, {}),  # Shared by columns, and streamed.
    *in_turn(CPU_SHAPES, USUAL, {}),
    *in_turn(CPU_SHAPES[::-1], FUSED, {}),
    *in_turn(CPU_SHAPES[1:], {}, RMS | SUM),
    *in_turn(CPU_SHAPES[2::-1], FUSED, SUM),
    *in_turn(CPU_SHAPES[3::-1], {}, RMS),
    ((1, 40, 64), (BF16, BF16), {"dropout_key": ()}, {}),  # The mask runs past a full tile.
    ((2, 601, 515), (F32, F16), FUSED, {}),
    ((1, 650, 2047), (F32, BF16), USUAL, SUM),  # Streamed between ragged ends.
    ((1, 5, 2080), (F32, F32), FUSED, SUM),  # Written in strips, the last of which is shorter.
    ((1, 5, 2080), (BF16, BF16), USUAL, {}),
    ((1, 5, 2080), (BF16, BF16), {}, ALONE),
    ((2, 33, 70), (F16, F16), {}, PRE_NORM),  # It has one gradient, and a pass of its own.
    ((1, 5, 2080), (BF16, BF16), {}, PRE_NORM),
    ((1, 320, 2047), (F32, F32), {}, PRE_NORM | {"norm": "layer"}),  # Streamed.
    ((1, 2, 17001), (F32, F32), {}, RMS),  # Shared by columns.
    *OTHER_FORMS,
    ((1, 2, 17001), (F32, F32), {}, ALONE | {"y_dtype": BF16}),
    ((1, 20001, 80), (F32, F32), {}, ALONE),  # Streamed, with a row's last vectors.
    ((1, 8001, 112), (F32, F32), {}, {}),
    ((1, 14001, 96), (F32, BF16), {}, {"y_dtype": BF16}),
]


TAILS = range(3, 71)  # With an offset, a lane past the end would show in the statistics.
# Each side of one, two and four vectors of the mask's counters.
RAGGED_MASKS = [17, 19, 31, 33, 48, 49, 63, 65, 96, 97, 127, 129, 192, 193, 255, 257, 321, 1025]
NEW_STRATEGIES = [499, 500, 501, 4096, 4097, 6113, 8192, 8193, 15361]


@on("cpu")  # The driver cannot reach a card, so --hardware sweeps with this too.
@pytest.mark.handlers
@pytest.mark.quick_compile
def test_widths(implementation):
    """One program holds a call for each width."""
    is_ours = not harness.is_ascend(implementation)
    cases = [oracle.inputs((9, width)) for width in [*TAILS, *NEW_STRATEGIES]]
    cases = [case._replace(x=case.x + 100) if is_ours else case for case in cases]
    both, alone = harness.both_primitives(implementation), with_vjp(harness.ours(implementation))

    def function(cases):
        return [(both(*case), alone(case.x, None, *case[2:])) for case in cases]

    for case, (results, (y, dx, *_)) in zip(
        cases, jax.device_get(harness.run(implementation, function, cases)), strict=True
    ):
        for found, references in [
            (results, oracle.solve(case, oracle.ALPHA)),
            ({"y": y, "dx": dx}, oracle.solve(case._replace(gx=0), 1)),
        ]:
            bounds = oracle.off_centre(references) if is_ours else oracle.VENDOR_BOUNDS
            oracle.assert_within(found, references, bounds, found.keys() - {"mean"})
    for width in RAGGED_MASKS:
        harness.check(implementation, *forms.inputs((19, width), USUAL))


@on("cpu")
@pytest.mark.quick_compile
@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(problem, marks=pytest.mark.slow if math.prod(problem[0]) > 500_000 else ())
        for problem in CPU_PROBLEMS
    ],
    ids=lambda problem: " ".join(map(str, [problem[0], *problem[1]])),
)
def test_shapes_and_forms(implementation, problem):
    shape, dtypes, arrays, formula = problem
    if shape[0] > 1:  # Each group has parameters of its own.
        arrays = arrays | {"gamma": "BG", "beta": "BG"}
    settings = {name: formula[name] for name in formula.keys() & {"y_dtype", "has_branch"}}
    options = {name: formula[name] for name in formula.keys() - settings.keys()}
    case, dy = forms.inputs(shape, arrays, *dtypes, **settings)
    cotangents = forms.cotangents(dy, h_dtype=dtypes[0], **options)
    harness.check(implementation, case, cotangents, dtype=dy.dtype, feature_ndim=1, **options)


@pytest.mark.slow
def test_cuda():
    with driver.running(build("plain", "cuda_driver") / "cuda_driver", "cuda") as gpu:
        for width in TAILS:
            gpu.check((1, 8, width), offset=100)
            gpu.check((1, 9, width), offset=100, **ALONE)
        for width in RAGGED_MASKS:
            gpu.check((1, 19, width), options=USUAL)
        for width in NEW_STRATEGIES:
            gpu.check((1, 5, width))
        for shape, dtypes, options, formula in OTHER_FORMS:
            gpu.check(shape, dtypes, options=options, **formula)
        # Many turns through two stages and through one, with and without late inputs.
        for dtypes, options, formula in [((BF16, BF16), USUAL, {}), ((F32, F32), FUSED, SUM)]:
            gpu.check((1, 70, 4200), dtypes, options=options, **formula)
            gpu.check((1, 45, 776), dtypes, options=options, **formula)
