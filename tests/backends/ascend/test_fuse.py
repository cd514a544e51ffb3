"""A post-norm model in plain Flax reaches Huawei's DeepNorm operators with its own sum."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jax_deepnorm import fuse
from jax_deepnorm._backends import choice
from tests.fuse.support import assert_same, inputs, layer_norm, rms_norm
from tests.support import harness, oracle
from tests.support.oracle import ALPHA, F32

X, W, B = ARRAYS = inputs((3, 5, 32))
BOUND = oracle.VENDOR_BOUNDS[F32]


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        gx = nn.Dense(32, name="down")(nn.gelu(nn.Dense(64)(x)))
        return nn.LayerNorm()(ALPHA * x + gx), gx


def test_adam_trains_it_and_the_operators_get_x_gx_and_alpha(route, cann):
    def loss(params):
        y, gx = Model().apply(params, jnp.asarray(X))
        return jnp.mean((y - np.sin(X)) ** 2), gx

    def trained(loss, after_each_step=lambda gx: None):
        @jax.jit
        def step(params, state):
            (value, gx), gradients = jax.value_and_grad(loss, has_aux=True)(params)
            updates, state = adam.update(gradients, state)
            return optax.apply_updates(params, updates), state, value, gx

        adam, params, losses = optax.adam(0.01), Model().init(jax.random.key(0), X), []
        state = adam.init(params)
        for _ in range(5):
            params, state, value, gx = jax.block_until_ready(step(params, state))
            after_each_step(gx)
            losses.append(value)
        return jnp.stack(losses)

    def check_what_they_received(gx):
        for operator in ("aclnnDeepNorm", "aclnnDeepNormGrad"):
            assert cann.received(operator, "alpha") == [ALPHA]
            np.testing.assert_array_equal(cann.received(operator, "x"), X.ravel())
            np.testing.assert_array_equal(cann.received(operator, "gx"), gx.ravel())

    losses = trained(fuse(loss, implementation=route), check_what_they_received)
    harness.assert_close(losses, trained(loss), BOUND)
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.quick_compile
@pytest.mark.parametrize(
    ("function", "alpha"),
    [
        pytest.param(lambda x, w, b: layer_norm(jnp.sin(x) + x, w, b), 1, id="no alpha"),
        pytest.param(lambda x, w, b: layer_norm(jnp.sin(x) + x / 4, w), 0.25, id="a divisor"),
        pytest.param(lambda x, w, b: layer_norm(jnp.sqrt(4) * x + x**2), 2, id="alpha from jnp"),
        pytest.param(lambda x, w, b: layer_norm(x + b, w), None, id="a bias is no branch"),
        pytest.param(lambda x, w, b: rms_norm(x + jnp.sin(x), w), None, id="an RMS norm"),
        pytest.param(lambda x, w, b: (h := x + x**2) + layer_norm(h), None, id="pre-norm"),
    ],
)
def test_which_sums_are_taken_in(cann, function, alpha):
    (entry,) = fuse(function, implementation="ascend").report(*ARRAYS)
    assert entry.parts == (("sum",) if alpha else ())
    assert_same(function, *ARRAYS, implementation="ascend", bound=BOUND)
    if alpha:
        assert cann.received("aclnnDeepNormGrad", "alpha") == [alpha]
        np.testing.assert_array_equal(cann.received("aclnnDeepNormGrad", "x"), X.ravel())


def test_none_means_the_default_platforms_backend(cann, monkeypatch):
    fused = fuse(lambda x: layer_norm(2 * x + jnp.sin(x)))
    assert fused.report(X)[0].parts == ()
    monkeypatch.setattr(choice.TABLE["cpu"], "default_on", ())
    monkeypatch.setattr(choice.TABLE["ascend"], "default_on", ("cpu",))
    assert str(fused.report(X)).endswith("ascend   fused, with sum")
