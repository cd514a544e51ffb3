"""Arguments, their errors, and how a backend is chosen."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_deepnorm
from jax_deepnorm import backends, deep_norm, deep_norm_fwd, deep_norm_grad
from tests.support import harness, oracle, processor
from tests.support.implementations import on

pytestmark = pytest.mark.quick_compile

X, GX, GAMMA, BETA, DY = oracle.inputs((3, 8))
STATISTIC = np.ones((3, 1), np.float32)
DROPOUT = {"dropout_rate": 0.5, "dropout_key": np.ones(2, np.uint32)}

BAD_FOR_ALL = [
    ({"gx": GX[:1]}, ValueError, r"gx must have x's shape \(3, 8\), got \(1, 8\)"),
    ({"gx": GX[0]}, ValueError, "Nothing is broadcast"),
    ({"gamma": GAMMA[:7]}, ValueError, r"gamma must have the shape .* got \(7,\)"),
    ({"gamma": GAMMA[None]}, ValueError, r"got \(1, 8\)"),
    ({"gamma": np.ones((2, 3, 8), "f")}, ValueError, r"got \(2, 3, 8\)"),
    ({"gamma": np.float32(1)}, ValueError, r"got \(\)"),
    ({"x": X.astype(np.int32)}, TypeError, "x must be float32.*got int32"),
    ({"gx": GX.astype(np.complex64)}, TypeError, "gx must be float32.*got complex64"),
    ({"gamma": GAMMA > 0}, TypeError, "gamma must be float32.*got bool"),
    ({"x": X.astype(jnp.float8_e4m3fn)}, TypeError, "got float8_e4m3fn"),
    ({"x": X.tolist()}, TypeError, "x must be a JAX or NumPy array, got list"),
    ({"gx": None}, TypeError, "needs the branch gx apart from x"),
    ({"alpha": np.ones(2)}, ValueError, r"alpha must .* \(2,\)"),
    ({"alpha": jnp.ones}, TypeError, "alpha must be a real number"),
    ({"alpha": "2"}, TypeError, "alpha must be a real number"),
    ({"alpha": None}, TypeError, "alpha must be a real number"),
    ({"alpha": 1j}, TypeError, "alpha must be a real number"),
    ({"alpha": True}, TypeError, "alpha must be a real number"),
    ({"alpha": np.nan}, ValueError, "alpha must be finite"),
    ({"alpha": 1e39}, ValueError, "alpha must be finite in float32"),
    ({"alpha": 10**400}, ValueError, "alpha must be finite in float32"),
    ({"alpha": Fraction(-(10**5000), 3)}, ValueError, "alpha must be finite in float32"),
    ({"implementation": "gpu"}, ValueError, "implementation must be one of .* got 'gpu'"),
    ({"implementation": "cuda"}, ValueError, "needs the platform cuda, not cpu"),
]
BAD_FOR_FORWARD = [
    ({"beta": X}, ValueError, "gamma and beta must have the same shape"),
    ({"x": np.float32(1), "gx": np.float32(1)}, ValueError, "at least one axis"),
    ({"epsilon": -1e-6}, ValueError, "epsilon must not be negative"),
    ({"epsilon": 1e-38}, ValueError, "epsilon must be 0 or at least 1.17.*e-38, got 1e-38"),
    ({"epsilon": 1e-50}, ValueError, "which float32 arithmetic takes for 0"),
    ({"epsilon": np.inf}, ValueError, "epsilon must be finite"),
    ({"epsilon": np.nan}, ValueError, "epsilon must be finite"),
    ({"epsilon": 10**400}, ValueError, "epsilon must be finite"),
    ({"epsilon": None}, TypeError, "epsilon must be a real number"),
]
BAD_FOR_DEEP_NORM = [
    ({"save": "outputs"}, ValueError, "save must be 'inputs' or 'output'"),
    ({"save": "output", "return_sum": True}, ValueError, "already keeps one array"),
    ({"norm": "RMS"}, ValueError, "norm must be 'layer' or 'rms', got 'RMS'"),
    ({"alpha": X}, ValueError, r"alpha must have the shape \(8,\) .* got \(3, 8\)"),
    ({"branch_bias": X}, ValueError, r"branch_bias must have the shape \(8,\) .* got \(3, 8\)"),
    ({"branch_bias": 1.0}, TypeError, "branch_bias must be a JAX or NumPy array, got float"),
    ({"branch_bias": np.arange(8)}, TypeError, "branch_bias must be float32.*got int32"),
    ({"branch_scale": GAMMA[:3]}, ValueError, r"broadcast .* got \(3,\).* shape \(3, 1\)"),
    ({"branch_scale": X[None]}, ValueError, r"branch_scale must broadcast .* got \(1, 3, 8\)"),
    ({"branch_scale": STATISTIC > 0}, TypeError, "branch_scale must be float32.*got bool"),
    ({"branch_scale": [1.0] * 8}, TypeError, "branch_scale must be a real number"),
    ({"branch_scale": np.inf}, ValueError, "branch_scale must be finite"),
    (DROPOUT | {"branch_scale": 3e38}, ValueError, r"\(1 - dropout_rate\) must be finite"),
    ({"dropout_rate": 0.1}, ValueError, "dropout needs a dropout_key"),
    (DROPOUT | {"dropout_rate": -0.1}, ValueError, "dropout_rate must be from 0 to 1, got -0.1"),
    (DROPOUT | {"dropout_rate": 10}, ValueError, "dropout_rate must be from 0 to 1, got 10"),
    (DROPOUT | {"dropout_rate": np.nan}, ValueError, "dropout_rate must be finite"),
    (DROPOUT | {"dropout_rate": 0.9999}, ValueError, "mean by 0.9155, .* as 65529/65536 is"),
    (DROPOUT | {"dropout_rate": 0.99999}, ValueError, "mean by 0, .* as 65535/65536 is"),
    (DROPOUT | {"dropout_key": np.ones(1, np.uint32)}, TypeError, "Make one from a seed"),
    (DROPOUT | {"dropout_rate": None}, TypeError, "dropout_rate must be a real number"),
    (DROPOUT | {"dropout_key": 0}, TypeError, "dropout_key must be a JAX key.* got int"),
    (DROPOUT | {"dropout_key": np.array(3, np.uint32)}, TypeError, "Make one from a seed"),
    (DROPOUT | {"dropout_key": GAMMA[:2]}, TypeError, "must be a JAX key.* got float32"),
    (DROPOUT | {"dropout_key": np.ones((3, 2), np.uint32)}, ValueError, "must be a single key"),
]
BAD_FOR_GRAD = [
    ({"dy": DY[:2]}, ValueError, "dy must have x's shape"),
    ({"mean": STATISTIC[:, 0]}, ValueError, r"mean must have shape \(3, 1\)"),
    ({"rstd": X}, ValueError, r"rstd must have shape \(3, 1\)"),
]


@pytest.mark.parametrize(
    ("function", "change", "error", "message"),
    [(deep_norm, *bad) for bad in BAD_FOR_ALL + BAD_FOR_FORWARD + BAD_FOR_DEEP_NORM]
    + [(deep_norm_fwd, *bad) for bad in BAD_FOR_ALL + BAD_FOR_FORWARD]
    + [(deep_norm_grad, *bad) for bad in BAD_FOR_ALL + BAD_FOR_GRAD],
)
def test_bad_input(function, change, error, message):
    own = {"dy": DY, "mean": STATISTIC, "rstd": STATISTIC}
    own = own if function is deep_norm_grad else {"beta": BETA}
    with pytest.raises(error, match=message):
        function(**{"x": X, "gx": GX, "gamma": GAMMA, "alpha": 2, **own, **change})


def test_bad_jax_scalars():
    with pytest.raises(ValueError, match="alpha must be finite"):
        deep_norm(X, GX, alpha=jnp.array(np.inf))
    with pytest.raises(ValueError, match="alpha must have the shape"):
        jax.jit(lambda alpha: deep_norm(X, GX, alpha=alpha))(jnp.ones(1))
    with pytest.raises(ValueError, match="alpha must be a scalar"):
        deep_norm_fwd(X, GX, alpha=jnp.ones(8))
    with pytest.raises(TypeError, match="dropout_rate must be known at trace time"):
        jax.jit(lambda rate: deep_norm(X, GX, alpha=1, **DROPOUT | {"dropout_rate": rate}))(0.1)
    with pytest.raises(ValueError, match=r"must be a single key, got shape \(2,\)"):
        deep_norm(X, GX, alpha=1, dropout_rate=0.1, dropout_key=jax.random.split(jax.random.key(0)))
    with pytest.raises(TypeError, match="epsilon must be known at trace time"):
        jax.jit(lambda epsilon: deep_norm(X, GX, alpha=1, epsilon=epsilon))(1e-6)
    with pytest.raises(TypeError, match="alpha"):
        deep_norm(X, GX)


@pytest.mark.parametrize("outside", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_jax_can_report_a_reused_key(outside):
    def twice(first, second):
        x = deep_norm(X, GX, alpha=2, dropout_rate=0.1, dropout_key=first)
        return deep_norm(x, GX, alpha=2, dropout_rate=0.1, dropout_key=second)

    with jax.debug_key_reuse(True):
        outside(lambda key: twice(*jax.random.split(key)))(jax.random.key(0))
        with pytest.raises(jax.errors.KeyReuseError):
            outside(lambda key: twice(key, key))(jax.random.key(0))


def test_every_kind_of_alpha_gives_the_same():
    expected = deep_norm(X, GX, alpha=2.0)
    for alpha in (2, np.float16(2), np.int64(2), np.array(2.0), jnp.array(2), jnp.bfloat16(2)):
        np.testing.assert_array_equal(deep_norm(X, GX, alpha=alpha), expected)


def test_a_named_kernel_refuses_float64():
    with jax.enable_x64():
        for name in ("cpu", "cuda", "ascend"):
            with pytest.raises(ValueError, match=f"'{name}' cannot run: it has no float64"):
                deep_norm(X, GX, GAMMA.astype(np.float64), alpha=2, implementation=name)
        assert deep_norm(X, GX, alpha=jnp.float64(2), implementation="cpu").dtype == np.float32


def test_the_default_on_cpu_is_the_native_kernel():
    harness.run("cpu", harness.with_vjp(harness.ours(None)), X, GX, GAMMA, BETA, DY)


@pytest.mark.parametrize(
    ("shape", "features"),
    [((3, 8), (8,)), ((3, 4, 8), (4, 8)), ((3, 8), (3, 8)), ((3, 1, 8), (8,)), ((3, 9, 1), (9, 1))],
    ids=str,
)
def test_grad_without_gamma_normalises_the_axes_that_mean_shows(shape, features):
    case = oracle.inputs(shape, features=features)._replace(gamma=np.ones(features))
    _, mean, rstd = deep_norm_fwd(case.x, case.gx, None, case.beta, alpha=2)
    gradients = deep_norm_grad(case.dy, case.x, case.gx, None, mean, rstd, alpha=2)
    oracle.assert_within(gradients._asdict(), oracle.solve(case, 2), names=gradients._fields)


@pytest.mark.parametrize("weak", oracle.Inputs._fields)
@pytest.mark.parametrize("name", [None, "cpu"])
def test_a_weak_type_yields_under_x64(name, weak):
    case = oracle.inputs((3, 32))
    with jax.enable_x64():
        case = case._replace(**{weak: jnp.full(getattr(case, weak).shape, 0.75)})
        results = harness.run("cpu", harness.both_primitives(name), *case)
        assert {result.dtype for result in results.values()} == {oracle.F32}
        loss = lambda *arrays: harness.ours(name)(*arrays)[0, 0]  # noqa: E731
        gradients = harness.run("cpu", jax.grad(loss, range(4)), *case[:4])
        assert [g.dtype for g in gradients] == [array.dtype for array in case[:4]]
    oracle.assert_within(results, oracle.solve(case, oracle.ALPHA), names=["y", "dbeta"])


def test_weak_types_are_float64_alone_or_beside_it():
    with jax.enable_x64():
        weak = jnp.full(8, 1 + 2**-40)
        assert deep_norm(weak, weak, None, weak, alpha=2)[0] == 1 + 2**-40
        assert deep_norm(np.ones(8), np.ones(8, "f"), None, weak, alpha=2)[0] == 1 + 2**-40


FORWARD_MODE = {
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "jacfwd": jax.jacfwd,
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
}


@pytest.mark.parametrize("name", FORWARD_MODE)
@pytest.mark.parametrize("outside", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_forward_mode_by_default_names_the_fix(name, outside):
    with pytest.raises(TypeError, match="Pass forward_mode=True"):
        outside(FORWARD_MODE[name](lambda x: deep_norm(x, GX, alpha=2)))(X)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=on("cpu", "xla", "gpu_jnp", "ascend")),
        pytest.param({"save": "output"}, marks=on("cpu", "gpu_jnp")),
        pytest.param({"forward_mode": True}, marks=on("cpu", "cuda")),
    ],
    ids=str,
)
def test_strict_promotion(implementation, options):
    case = oracle.inputs((3, 32), oracle.BF16, oracle.F16)
    function = harness.with_vjp(harness.ours(implementation, **options))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        strict = jax.jit(function)(*case)
    harness.assert_close(strict, jax.jit(function)(*case), 1e-6)


def test_backends():
    xla, cpu, cuda, ascend = backends()
    assert [b.name for b in (xla, cpu, cuda, ascend)] == ["xla", "cpu", "cuda", "ascend"]
    assert xla.available and cpu.available
    assert cpu.details == f"{processor.runnable()[0]} kernels"
    assert cuda == ("cuda", False, "JAX has no cuda device")


def test_exports_little():
    public = {name for name in vars(jax_deepnorm) if not name.startswith("_")}
    assert public - {"equinox", "keras", "linen", "nnx"} == set(jax_deepnorm.__all__)


@pytest.mark.slow
def test_the_environment_variable_counts_as_naming():
    script = """
        import os, jax, jax.numpy as jnp
        from jax_deepnorm import deep_norm
        os.environ["JAX_DEEPNORM_IMPLEMENTATION"] = "ignored: it was read at import"
        x = jnp.ones((2, 4))
        for name in (None, "cpu"):
            try:
                lowered = jax.jit(lambda x: deep_norm(x, x, alpha=1, implementation=name)).lower(x)
                print(name, "jax_deepnorm_cpu_fwd" in lowered.as_text())
            except ValueError as error:
                print(error)
    """
    assert harness.python(script, JAX_DEEPNORM_IMPLEMENTATION="xla") == "None False\ncpu True\n"
    output = harness.python(script, JAX_DEEPNORM_IMPLEMENTATION="cuda")
    assert "'cuda' (set by JAX_DEEPNORM_IMPLEMENTATION) cannot run" in output
    output = harness.python(script, JAX_DEEPNORM_IMPLEMENTATION="fast")
    assert "JAX_DEEPNORM_IMPLEMENTATION must be one of" in output


@pytest.mark.slow
@pytest.mark.release
def test_an_alpha_or_a_shape_that_changes_on_each_step():
    """A JAX scalar compiles once. Python numbers and shapes do each time, and old programs go."""
    script = """
        import gc, jax, jax.numpy as jnp, numpy as np
        from jax_deepnorm import deep_norm
        from jax_deepnorm._rules.caching import MOST_PROGRAMS

        def programs(alphas):
            for alpha in alphas:
                deep_norm(x, x, alpha=alpha)
            gc.collect()
            return len(jax.devices()[0].client.live_executables())

        x, scalars = jnp.ones((2, 8)), [jnp.float32(n) for n in range(5)]
        once = programs(scalars[:1])
        assert programs(scalars) == once
        assert programs(range(5)) == once + 5
        assert programs(range(MOST_PROGRAMS + 20)) < once + MOST_PROGRAMS + 5
        for rows in range(3, MOST_PROGRAMS + 20):
            x = np.ones((rows, 8), np.float32)
            deep_norm(jax.device_put(x), jax.device_put(x), alpha=2)
        assert programs([]) < once + MOST_PROGRAMS + 5
    """
    harness.python(script, JAX_DISABLE_MOST_OPTIMIZATIONS=1)


def test_a_traced_call_leaves_no_jit_of_its_own():
    def primitives(function):
        return {each.primitive.name for each in jax.make_jaxpr(function)(jnp.ones((2, 8))).eqns}

    def norm(x):
        return deep_norm(x, x, alpha=2, forward_mode=True)

    assert primitives(jax.jit(norm)) == {"jit"}
    assert "deep_norm_fwd" in primitives(norm) and "jit" not in primitives(norm)
