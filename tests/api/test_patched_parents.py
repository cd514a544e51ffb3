"""The layers that replace a framework's own, while other code changes the framework."""

import functools
import importlib
import types

import jax
import numpy as np
import pytest

from tests.support import harness, oracle

pytestmark = pytest.mark.quick_compile

X = oracle.inputs((24, 24)).x
KEY = jax.random.key(0)
LIBRARIES = {"linen": "flax.linen", "nnx": "flax.nnx", "equinox": "equinox.nn"}
LIBRARIES["keras"] = "keras.layers"


@pytest.fixture(params=[(f, n) for f in LIBRARIES for n in ("LayerNorm", "RMSNorm")], ids="-".join)
def pair(request):
    """Our class and its parent, and `apply(layer_class, x, epsilon)`."""
    framework, name = request.param
    nnx = request.getfixturevalue("nnx") if framework == "nnx" else None
    name += "alization" if framework == "keras" else ""

    def apply(layer_class, x, epsilon=1e-6):
        if framework == "linen":
            return layer_class(epsilon).init_with_output(KEY, x)[0]
        if framework == "nnx":
            return layer_class(24, epsilon=epsilon, rngs=nnx.Rngs(0))(x)
        if framework == "equinox":
            return jax.vmap(layer_class(24, epsilon))(x)
        return layer_class(epsilon=epsilon)(x)

    library = importlib.import_module(LIBRARIES[framework])
    return types.SimpleNamespace(
        library=library,
        name=name,
        method="call" if framework == "keras" else "__call__",
        ours=getattr(importlib.import_module(f"jax_deepnorm.{framework}"), name),
        parent=getattr(library, name),
        apply=apply,
    )


def on_kernels(pair):
    return harness.run("cpu", lambda x: pair.apply(pair.ours, x), X, kernels=["fwd"])


def test_under_its_parents_name_it_still_reaches_its_parents_code(pair, monkeypatch):
    too_small = 1e-40  # For the kernels.
    expected = pair.apply(pair.parent, X), pair.apply(pair.parent, X, too_small)
    monkeypatch.setattr(pair.library, pair.name, pair.ours)
    harness.assert_close(on_kernels(pair), expected[0])
    np.testing.assert_array_equal(pair.apply(pair.ours, X, too_small), expected[1])


@pytest.mark.parametrize("wraps", [False, True])
def test_a_patch_of_the_parents_call_runs_once_and_only_while_it_is_there(pair, monkeypatch, wraps):
    expected, original = pair.apply(pair.parent, X), getattr(pair.parent, pair.method)

    def patch(self, x):
        return original(self, x) + 1

    with monkeypatch.context() as patches:
        patches.setattr(
            pair.parent, pair.method, functools.wraps(original)(patch) if wraps else patch
        )
        harness.assert_close(pair.apply(pair.ours, X), expected + 1)
    harness.assert_close(on_kernels(pair), expected)
