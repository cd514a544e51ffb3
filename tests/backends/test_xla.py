"""What is particular to the jnp formulas."""

import jax
import numpy as np
import pytest

from jax_deepnorm._backends.xla.gpu import SCOPE
from tests.support import harness, oracle, stand_ins
from tests.support.harness import SAVES, with_vjp
from tests.support.oracle import BOUNDS, F32


@pytest.mark.parametrize("platform", ["cpu", "cuda", "rocm", "tpu"])
def test_only_gpus_get_the_gpu_formulas(platform):
    traced = jax.jit(with_vjp(harness.ours("xla"))).trace(*oracle.inputs((4, 8)))
    text = traced.lower(lowering_platforms=(platform,)).as_text(debug_info=True)
    assert (SCOPE in text) == (platform in ("cuda", "rocm"))


@pytest.mark.parametrize("name", [None, "gpu_jnp"])
def test_float64_throughout(name, monkeypatch):
    if name == "gpu_jnp":
        stand_ins.pose_as_gpu(name, monkeypatch)
    with jax.enable_x64():
        case = oracle.Inputs(*(a.astype(np.float64) / 3 for a in oracle.inputs((16, 1024))))
        case = case._replace(gx=case.gx.astype(F32))
        results = harness.run(name or "xla", harness.both_primitives(name, alpha=0.1), *case)
        oracle.assert_within(results, oracle.solve(case, 0.1), BOUNDS | {np.dtype(float): 1e-14})
        assert results["rstd"].dtype == results["dgamma"].dtype == np.float64


@pytest.mark.quick_compile
@SAVES
def test_the_jnp_lowering_grows_linearly_with_unrolled_depth(save):
    """XLA's CPU backend would copy each layer's backward into the kernels of all earlier ones."""
    norm, case = harness.ours("xla", save=save), oracle.inputs((2, 16, 64))

    def loss(layers, x):
        for w, gamma, beta in layers:
            x = norm(x, x @ w, gamma, beta)
        return (x * x).sum()

    def lines(depth):
        layers = [(np.eye(64, dtype=np.float32), case.gamma, case.beta)] * depth
        return jax.jit(jax.grad(loss)).lower(layers, case.x).compile().as_text().count("\n")

    assert lines(12) < 2.2 * lines(6)
