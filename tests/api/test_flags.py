"""Every flag of every function and layer takes booleans, and nothing that only looks like one."""

import importlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_deepnorm
from jax_deepnorm import deep_norm, equinox, keras, linen
from tests.support import harness, oracle

pytestmark = pytest.mark.quick_compile

X, GX, *_ = oracle.inputs((3, 8))
KEY, FIELDS = jax.random.key(0), {"alpha": 2, "dropout_rate": 0.5}


def with_function(**given):
    return deep_norm(X, GX, X[0], alpha=2, **given)


def with_linen(call=None, **given):
    call = call or ({} if "deterministic" in given else {"deterministic": False})
    return linen.DeepNorm(**FIELDS, **given).init_with_output(KEY, X, GX, **call)


def with_nnx(call=(), **given):
    from flax import nnx

    from jax_deepnorm.nnx import DeepNorm

    layer = DeepNorm(8, **FIELDS, **given, rngs=nnx.Rngs(0))
    return layer(X, GX, rngs=KEY, **dict(call)), nnx.state(layer, nnx.Param)


def with_equinox(call=(), **given):
    layer = equinox.DeepNorm(8, **FIELDS, **given)
    return layer(X, GX, KEY, **dict(call)), layer.weight, layer.bias, layer.branch_bias


def with_keras(call=(), **given):
    layer = keras.DeepNorm(**FIELDS, **given, seed=0)
    return layer(X, GX, **dict(call)), layer.get_weights()


@pytest.fixture(params=["function", "linen", "nnx", "equinox", "keras"])
def ways(request):
    """For each flag in the signatures, a function from its value to all that it might change."""
    if request.param == "nnx":
        request.getfixturevalue("nnx")
        importlib.import_module("jax_deepnorm.nnx")
    run, module = globals()[f"with_{request.param}"], getattr(jax_deepnorm, request.param, None)

    def flags(function):
        found = inspect.signature(function).parameters.values()
        return [each.name for each in found if each.annotation in ("bool", "bool | None")]

    made = flags(module.DeepNorm.__init__ if module else deep_norm)
    called = flags(getattr(module.DeepNorm, "call", module.DeepNorm.__call__)) if module else []
    assert {"return_sum", "forward_mode"} < set(made) and len(called) == bool(module)
    return [(name, lambda value, name=name: run(**{name: value})) for name in made] + [
        (name, lambda value, name=name: run(call={name: value})) for name in called
    ]


def test_what_is_not_a_boolean_is_refused(ways):
    for name, run in ways:
        for value in ("False", "", np.str_("0"), 2, 0.5, [False]):
            with pytest.raises(TypeError, match=f"{name} must be True or False"):
                run(value)


def test_other_spellings_of_a_boolean_give_the_same(ways):
    for _, run in ways:
        for clean, other in [
            (True, np.True_),
            (False, np.False_),
            (True, jnp.array(1)),
            (False, 0),
        ]:
            harness.assert_close(run(other), run(clean), 0)
