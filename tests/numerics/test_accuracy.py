"""The error bounds of docs/numerics.md, against the float64 oracle."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_deepnorm import deep_norm, deep_norm_fwd, deep_norm_grad
from tests.support import harness, oracle
from tests.support.oracle import ALPHA, BF16, F16, F32, KERNEL_DTYPES

pytestmark = [pytest.mark.primitives, pytest.mark.versioned]
own_kernels = pytest.mark.own_kernels
SHAPE = (16, 1024)
OUTLIER_BOUND = 3e-6


def check(implementation, case, alpha=ALPHA, epsilon=1e-6, bounds=None):
    results = harness.solve(implementation, case, alpha, epsilon)
    references = oracle.solve(case, alpha, epsilon)
    oracle.assert_within(results, references, bounds or harness.bounds(implementation))
    return results, references


def scaled(case, factor=1.0, offset=0.0):
    x = (case.x.astype(F32) * factor + offset).astype(case.x.dtype)
    return case._replace(x=x, gx=(case.gx.astype(F32) * factor).astype(case.gx.dtype))


@pytest.mark.both_routes
@pytest.mark.parametrize(
    ("shape", "dtypes"),
    [
        *zip(itertools.cycle([(3, 1001), (700, 130)]), KERNEL_DTYPES),
        *((SHAPE, d) for d in KERNEL_DTYPES[:3]),
    ],
    ids=str,
)
def test_ordinary_inputs(implementation, shape, dtypes):
    case = oracle.inputs(shape, *dtypes, parameter_dtype=dtypes[0])
    results, references = check(implementation, case)
    oracle.assert_within(results, references, harness.bounds(implementation), ["rstd"])
    np.testing.assert_allclose(results["mean"], references["mean"], atol=1e-6)


@own_kernels
@pytest.mark.parametrize(("dtype", "gx_dtype"), KERNEL_DTYPES[1:4], ids=str)
@pytest.mark.slow
def test_arrays_larger_than_the_cache(implementation, dtype, gx_dtype):
    check(implementation, oracle.inputs((2101, 1024), dtype, gx_dtype))


@pytest.mark.parametrize("width", [501, 8193])
def test_widths_where_kernels_change_strategy(implementation, width):
    """tests/backends/test_sweeps.py has the rest."""
    check(implementation, oracle.inputs((5, width)))


@own_kernels
@pytest.mark.parametrize(
    ("rows", "dtypes"), list(zip([32, 33, 1, 2, 3], KERNEL_DTYPES, strict=True)), ids=str
)
def test_very_wide_rows(implementation, rows, dtypes):
    """The CPU shares up to 32 such rows by columns."""
    check(implementation, oracle.inputs((rows, 2**14 + 19), *dtypes))


DTYPES = st.sampled_from([F32, BF16, F16])


@settings(max_examples=8)
@given(
    rows=st.lists(st.integers(1, 6), max_size=3),
    features=st.sampled_from([(17,), (40,), (129,), (5, 7), (2, 3, 11)]),
    dtypes=st.tuples(DTYPES, DTYPES, DTYPES),
    alpha=st.sampled_from([-2.0, 0.25, 1.0, 6.5]),
    seed=st.integers(0, 99),
)
@pytest.mark.slow
def test_any_shape_and_mix_of_dtypes(implementation, rows, features, dtypes, alpha, seed):
    case = oracle.inputs((*rows, *features), *dtypes, features=features, seed=seed)
    results, _ = check(implementation, case, alpha)
    assert [results[name].dtype for name in ("y", "dx", "dgx")] == [dtypes[0], *dtypes[:2]]
    assert {results[name].dtype for name in ("mean", "rstd", "dbeta", "dgamma")} == {F32}
    assert results["mean"].shape == results["rstd"].shape == (*rows, *[1] * len(features))


@pytest.mark.parametrize("dtypes", [(F32, F32, F32), (BF16, F32, F16), (F32, BF16, BF16)], ids=str)
def test_grad_gives_each_cotangent_its_arguments_dtype(implementation, dtypes):
    case = oracle.inputs(SHAPE, *dtypes)
    values = harness.run(implementation, harness.with_vjp(harness.ours(implementation)), *case)
    assert [value.dtype for value in values[1:]] == [array.dtype for array in case[:4]]
    results = dict(zip(("y", "dx", "dgx", "dgamma", "dbeta"), values, strict=True))
    oracle.assert_within(
        results, oracle.solve(case, ALPHA), harness.bounds(implementation, by_grad=True)
    )


def test_a_traced_alpha_rounds_16_bits_only_once(implementation):
    case = oracle.inputs((16, 256), BF16)

    def function(alpha, *case):
        return harness.both_primitives(implementation, alpha)(*case)

    results = harness.run(implementation, function, np.float32(3.1), *case)
    assert results["y"].dtype == results["dx"].dtype == BF16
    oracle.assert_within(results, oracle.solve(case, 3.1), harness.bounds(implementation))


def test_a_wider_dy_is_not_narrowed(implementation):
    check(implementation, oracle.inputs(SHAPE, BF16)._replace(dy=oracle.inputs(SHAPE).dy))


@own_kernels
@pytest.mark.parametrize("shape", [(2**20, 17), (2, 2**20)], ids=str)
@pytest.mark.slow
def test_long_sums(implementation, shape):
    check(implementation, oracle.inputs(shape))


@own_kernels
@pytest.mark.slow
def test_long_sums_of_equal_terms(implementation):
    """Their rounding errors do not cancel."""
    case = oracle.inputs((1, 8))
    case = case._replace(**{n: np.repeat(getattr(case, n), 2**19, 0) for n in ("x", "gx", "dy")})
    check(implementation, case)


@own_kernels
@pytest.mark.slow
def test_parameter_gradients_of_many_bfloat16_rows(implementation):
    check(implementation, oracle.inputs((2**20, 8), BF16))


@own_kernels
@pytest.mark.parametrize("offset", [1e2, 1e3, 1e5])
def test_mean_far_above_the_spread(implementation, offset):
    spread = np.hypot(ALPHA, 1)
    case = scaled(oracle.inputs(SHAPE), offset=offset)
    check(implementation, case, bounds={F32: 1e-6 + 1e-7 * ALPHA * offset / spread})


def two_valued_rows(rows, width):
    """Their rounding errors add up. Each has a mean of up to its deviation."""
    rng = np.random.default_rng(0)
    is_high = np.arange(width) < rng.choice([1, width // 7, width // 2, width - 1], (rows, 1))
    x = (is_high - is_high.mean(1, keepdims=True)) / is_high.std(1, keepdims=True)
    return ((x + rng.uniform(-1.05, 1.05, (rows, 1))) * rng.uniform(0.5, 1, (rows, 1))).astype(F32)


def worst_row(y, x, norm):
    exact = oracle.solve((x, 0, np.ones(x.shape[1]), 0, x), 1, norm=norm)["y"]
    return (np.linalg.norm(y - exact, axis=1) / np.linalg.norm(exact, axis=1)).max()


@own_kernels
@pytest.mark.parametrize("norm", ["layer", "rms"])
@pytest.mark.parametrize(("width", "has_branch"), [(256, False), (1000, False), (4100, True)])
def test_rows_of_equal_terms(request, implementation, norm, width, has_branch):
    is_oldest_xla = harness.is_jnp(implementation) and jax.__version_info__ == (0, 8, 1)
    if is_oldest_xla and (width, norm) in [(256, "layer"), (1000, "layer"), (1000, "rms")]:
        reason = "this XLA adds a large array's rows as it does a small one's: see the next test"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    x = two_valued_rows(2**21 // width, width)
    ours = harness.ours(implementation, norm=norm, **{"alpha": 1} if has_branch else {})
    y = harness.run(implementation, ours, x, 0 * x if has_branch else None, kernels=["fwd"])
    assert worst_row(y, x, norm) <= oracle.BOUNDS[F32]


@pytest.mark.parametrize("norm", ["layer", "rms"])
@pytest.mark.parametrize("width", [256, 1024, 4000])
def test_a_small_array_with_an_outlier_in_xla(norm, width):
    """XLA's CPU compiler adds 32 terms in turn, so each after an outlier is rounded at its size."""
    x = two_valued_rows(1024, width)
    ours = harness.compile_with("xla", harness.ours("xla", norm=norm), x[:1], None, kernels=["fwd"])
    y = np.concatenate([ours(row[None], None) for row in x])
    assert worst_row(y, x, norm) <= OUTLIER_BOUND


@own_kernels
def test_bfloat16_around_100(implementation):
    case = scaled(oracle.inputs(SHAPE, BF16), offset=100)
    check(implementation, case, bounds=harness.bounds(implementation) | {F32: 1e-6 + 1e-7 * 100})


@own_kernels
@pytest.mark.parametrize("factor", [300, 12000])
def test_float16_whose_products_overflow(implementation, factor):
    case = scaled(oracle.inputs(SHAPE, F16), factor)
    case = case._replace(dy=case.dy * F16.type(1000))  # Keeps dx in the normal range.
    check(implementation, case, alpha=4.0)


@own_kernels
@pytest.mark.parametrize(
    ("width", "gx"),
    [(1, "given"), (7, "constant zero"), (1000, "given"), (1000, "constant zero"), (9000, "given")],
)
def test_constant_rows_are_exact(implementation, width, gx):
    case = oracle.inputs((6, width))
    levels = np.float32([[0], [0.1], [1e3 + 0.1], [-777.7], [3e7], [1e-3]])
    case = case._replace(x=levels + 0 * case.x, gx=levels / 3 + 0 * case.x)
    function = harness.both_primitives(implementation, alpha=3.1)

    def with_zero(x, gx, *rest):
        return function(x, jnp.zeros_like(x), *rest)

    results = harness.run(implementation, function if gx == "given" else with_zero, *case)
    np.testing.assert_array_equal(results["y"], np.broadcast_to(case.beta, case.x.shape))
    np.testing.assert_array_equal(results["dgamma"], 0)


@own_kernels
@pytest.mark.parametrize(("width", "dtype"), [(41, BF16), (994, F32), (16381, F32)], ids=str)
def test_constant_rows_are_exact_in_inference(implementation, width, dtype):
    """A GPU then has another formula. In float32, `width * (1 / width)` is not 1 for these."""
    powers = np.float32(2) ** np.arange(-20, 70, 9)
    levels = np.concatenate([powers, np.nextafter(powers, 0), np.logspace(-9, 23, 44, dtype=F32)])
    case = oracle.inputs((len(levels), width), dtype)
    x = np.broadcast_to(levels[:, None], case.x.shape).astype(dtype)
    norm = harness.ours(implementation, alpha=1)
    y = harness.run(implementation, norm, x, 0 * x, case.gamma, case.beta, kernels=["fwd"])
    np.testing.assert_array_equal(y, np.broadcast_to(case.beta.astype(dtype), x.shape))


@own_kernels
@pytest.mark.parametrize("width", [1000, 16384])
def test_the_limits_of_a_constant_row(implementation, width):
    """The least epsilon still counts. Past the limit, the first mean's squared errors overflow."""
    case, least, limit = oracle.inputs((40, width)), np.finfo(F32).tiny, 1e25 / np.sqrt(width)
    below, above = np.geomspace(limit / 1e5, limit, 20), np.geomspace(1.5 * limit, 1e37, 20)
    levels = np.concatenate([below, above]).astype(F32)[:, None]
    case = case._replace(x=levels + 0 * case.x, gx=0 * case.x)
    y = harness.solve(implementation, case, alpha=1, epsilon=least)["y"]
    exact = (y == case.beta).all(1)
    assert exact[: len(below)].all() and np.isnan(y[~exact]).all()


def test_a_tangent_rounds_h_as_the_forward_did():
    """Otherwise a constant row's n is that rounding over the root of epsilon: thousands."""
    x, ones = np.full((2, 1000), 3e7, F32), np.ones(1000, F32)

    def along_gamma(x, gamma):
        options = {"alpha": 3.1, "implementation": "xla", "forward_mode": True}
        return jax.jvp(lambda g: deep_norm(x, jnp.zeros_like(x), g, **options), [gamma], [ones])

    np.testing.assert_array_equal(harness.run("xla", along_gamma, x, ones), 0)


@own_kernels
def test_constant_rows_are_exact_with_a_traced_alpha(implementation):
    x, gx = np.full((2, 1000), 1000.1, F32), np.full((2, 1000), 0.3, F32)

    def function(alpha, x, gx):
        return deep_norm(x, gx, alpha=alpha, implementation=implementation)

    y = harness.run(implementation, function, np.float32(3.1), x, gx, kernels=["fwd"])
    np.testing.assert_array_equal(y, 0)


@own_kernels
@pytest.mark.parametrize(("factor", "epsilon"), [(1e15, 1e-6), (1e-15, 0.0)])
def test_extreme_scales(implementation, factor, epsilon):
    case = scaled(oracle.inputs(SHAPE), factor)
    _, references = check(implementation, case, epsilon=epsilon)
    norm = harness.ours(implementation, epsilon=epsilon, forward_mode=True)

    def along_dy(x, gx, dy):  # With a gamma of 1 the Jacobian is symmetric, so this is dx.
        return jax.jvp(lambda x: norm(x, gx), [x], [dy])[1]

    arrays = case.x, case.gx, case.dy * case.gamma
    tangent = harness.run(implementation, along_dy, *arrays, kernels=["fwd"])
    oracle.assert_within({"dx": tangent}, references, names=["dx"])


@own_kernels
@pytest.mark.parametrize(("factor", "epsilon"), [(1e15, 1e-6), (1e-15, 0.0)])
def test_extreme_scales_in_bfloat16(implementation, factor, epsilon):
    check(implementation, scaled(oracle.inputs(SHAPE, BF16), factor), epsilon=epsilon)


@own_kernels
@pytest.mark.parametrize(
    ("norm", "dtype", "x_scale", "name", "scale"),
    [
        ("layer", BF16, 1e-15, "dy", 1e-24),  # dy*x underflows,
        ("rms", BF16, 1e-15, "gamma", 1e-24),
        ("layer", BF16, 1e15, "gamma", 1e25),  # or overflows.
        ("rms", BF16, 1e15, "dy", 1e25),
        ("layer", F32, 1e15, "y", 1e-24),  # rstd*gamma underflows,
        ("rms", F32, 1e15, "y", 1e-24),
        ("layer", F32, 1e-15, "y", 1e25),  # or overflows.
        ("rms", BF16, 1e-15, "y", 1e25),
    ],
    ids=str,
)
def test_scales_whose_product_is_out_of_range(implementation, norm, dtype, x_scale, name, scale):
    """All arguments and results are normal numbers, so a formula must not form that product."""
    case = scaled(oracle.inputs((67, 64), dtype), x_scale)
    factors = {"gamma": scale, "beta": scale, "dy": 1 / scale} if name == "y" else {name: scale}
    arrays = case._asdict()
    case = case._replace(
        **{
            n: (arrays[n].astype(F32) * factor).astype(arrays[n].dtype)
            for n, factor in factors.items()
        }
    )
    function = harness.with_vjp(harness.ours(implementation, epsilon=0, norm=norm))
    values = harness.run(implementation, function, *case)
    results = dict(zip(("y", "dx", "dgx", "dgamma", "dbeta"), values, strict=True))
    references = oracle.solve(case, ALPHA, 0, norm=norm)
    oracle.assert_within(results, references, harness.bounds(implementation, by_grad=True))


@own_kernels
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("column", [0, 517])
def test_one_outlier(implementation, column, dtype):
    case = oracle.inputs(SHAPE, dtype)
    case.x[:, column] = 1e6
    results, references = harness.solve(implementation, case), oracle.solve(case, ALPHA)
    bounds = harness.bounds(implementation) | {F32: OUTLIER_BOUND}
    oracle.assert_within(results, references, bounds, ["y", "dx", "dgx", "dbeta"])
    oracle.assert_within(results, references, {F32: 1e-5}, ["dgamma"])


@own_kernels
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_an_overflowing_variance_is_right_or_nan(implementation, dtype):
    case, bounds = oracle.inputs((40, 1024), dtype), harness.bounds(implementation)
    case = scaled(case, np.logspace(16, 37, 40, dtype=F32)[:, None])
    results, references = harness.solve(implementation, case), oracle.solve(case, ALPHA)
    for name in ("y", "dx"):
        assert np.isfinite(results[name][0]).all()  # This row's variance is far from overflowing.
        for row, reference in zip(results[name], references[name], strict=True):
            if not np.isnan(row).all():
                oracle.assert_within({name: row}, {name: reference}, bounds, [name])


@own_kernels
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_inf_and_nan_stay_in_their_rows(implementation, dtype):
    case = oracle.inputs((9, 37), dtype)
    clean = harness.solve(implementation, case)
    case.x[0, 0], case.x[4, 36], case.gx[7, 20] = np.inf, np.nan, -np.inf
    results, bad = harness.solve(implementation, case), np.isin(np.arange(9), [0, 4, 7])
    for name in ("y", "dx", "dgx"):
        assert not np.isfinite(results[name][bad].astype(F32)).any()
        assert results[name][~bad].tobytes() == clean[name][~bad].tobytes()


@own_kernels
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_rounds_once_to_nearest_even_and_keeps_nan(implementation, dtype):
    """With constant rows y is beta: every 16-bit value, the ties between them, and near-ties."""
    values = np.arange(2**16, dtype=np.uint16).view(dtype).astype(F32)
    values = np.sort(values[np.isfinite(values) & ((abs(values) > 1e-37) | (values == 0))])
    ties = values[:-1] / 2 + values[1:] / 2
    ties = ties[abs(ties) > 1e-37]
    odd_nans = np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7FC00001]).view(F32)
    edges = np.float32([65519, 65520, 1e30, 3.4e38, np.inf, -np.inf])
    beta = np.concatenate([values, ties, *(np.nextafter(ties, F32.type(s)) for s in (9e9, -9e9))])
    beta = np.concatenate([edges, odd_nans, beta, edges, odd_nans])  # A row's end has other code.

    def function(x, beta):
        return deep_norm(x, x, None, beta, alpha=1, implementation=implementation)

    y = harness.run(implementation, function, np.zeros(beta.shape, dtype), beta, kernels=["fwd"])
    with np.errstate(over="ignore", invalid="ignore"):
        np.testing.assert_array_equal(np.asarray(y).astype(F32), beta.astype(dtype).astype(F32))


@own_kernels
def test_reads_every_float16_exactly(implementation):
    x = np.arange(2**16, dtype=np.uint16).view(F16)[:, None]

    def function(x):
        return deep_norm_fwd(x, jnp.zeros_like(x), alpha=1, implementation=implementation).mean

    mean = harness.run(implementation, function, x, kernels=["fwd"])
    np.testing.assert_array_equal(mean, np.where(np.isfinite(x), x, np.nan).astype(F32))


@own_kernels
def test_width_two_in_absolute_terms(implementation):
    """dx is nearly all cancellation, so the bound is relative to the terms that cancel."""
    case = oracle.inputs((50, 2))
    results, references = harness.solve(implementation, case), oracle.solve(case, ALPHA)
    conditioning = 1 + abs(references["mean"]) * references["rstd"]
    terms = abs(case.dy * case.gamma).max(1, keepdims=True) * references["rstd"]
    assert (abs(results["dgx"] - references["dgx"]) <= 1e-6 * terms * conditioning).all()


@pytest.mark.both_routes
def test_the_vendors_example(implementation):
    x = np.arange(1, 13, dtype=F32).reshape(3, 1, 4)
    gx, gamma = np.repeat(np.float32([2, 4, 6, 8]), 3).reshape(3, 1, 4), np.arange(4, dtype=F32)
    results = harness.solve(implementation, (x, gx, gamma, gamma, x), alpha=0.3)
    dgx = [
        [-1.205396, -0.457220, 2.036699, -0.374083],
        [-1.288479, 1.823942, -3.352263, 2.816800],
        [2.020061, -9.136050, -1.255268, 8.371257],
    ]
    expected = {
        "mean": [3.25, 6.95, 10.65],
        "rstd": [0.872871, 0.764160, 0.872871],
        "y": [
            [0, 0.432634, 1.388990, 8.106297],
            [0, 0.121215, 3.757569, 6.324098],
            [0, 1.305505, 3.134733, 5.487683],
        ],
        "dgx": dgx,
        "dx": np.multiply(dgx, 0.3),
        "dgamma": [-21.688281, -3.352391, 11.476006, 25.623389],
        "dbeta": [15, 18, 21, 24],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(results[name].squeeze(), values, atol=3e-5, err_msg=name)

    def with_made_up(statistic):
        options = {"alpha": 0.3, "implementation": implementation}
        return deep_norm_grad(x, x, gx, gamma, statistic, statistic, **options)

    made_up = np.arange(3, dtype=F32).reshape(3, 1, 1)
    gradients = harness.run(implementation, with_made_up, made_up, kernels=["bwd"])
    dgx = [
        [0] * 4,
        [-355.025, -371.96, -539.795, -552.73],
        [-8612.68, -11537.6, -11897.72, -12253.84],
    ]
    np.testing.assert_allclose(gradients.dgx.squeeze(), dgx, rtol=1e-5)
    np.testing.assert_allclose(gradients.dgamma, [143.1, 208.8, 254.3, 289.6], rtol=1e-5)
