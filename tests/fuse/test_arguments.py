"""A fused function does to its arguments what the function does."""

import collections
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_deepnorm import fuse
from tests.fuse.support import inputs, rms_norm
from tests.support import harness

pytestmark = [pytest.mark.quick_compile, pytest.mark.filterwarnings("error:jax_deepnorm.fuse")]

X = jnp.asarray(inputs()[0])


@dataclasses.dataclass(slots=True)
class Slotted:
    seen: object = None


def in_an_item(state, value):
    state["seen"] = value


def in_an_attribute(state, value):
    state.seen = value


# How to make a holder, to store an array in it, and to get that back.
HOLDERS = {
    "dict": (dict, in_an_item, lambda state: state["seen"]),
    "defaultdict": (collections.defaultdict, in_an_item, lambda state: state["seen"]),
    "list": (list, list.append, lambda state: state[0]),
    "deque": (collections.deque, collections.deque.append, lambda state: state[0]),
    "object": (types.SimpleNamespace, in_an_attribute, lambda state: state.seen),
    "slots": (Slotted, in_an_attribute, lambda state: state.seen),
    "nested": (
        lambda: (Slotted([]),),
        lambda state, value: state[0].seen.append(({"deep": (1, value)},)),
        lambda state: state[0].seen[0][0]["deep"][1],
    ),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_an_array_that_is_stored_in_an_argument_gets_its_value(kind):
    make, store, load = HOLDERS[kind]

    @fuse
    def step(state, x):
        store(state, rms_norm(x))
        return state

    state = make()
    assert step.report(state, X)[0].fused and state == make()  # A report stores nothing.
    with jax.checking_leaks():
        assert step(state, X) is state or kind == "nested"
    harness.assert_close(load(state), rms_norm(X))


def test_a_method_may_store_an_array_in_its_object_under_jit():
    class Model:
        @fuse
        def __call__(self, x):
            self.hidden = rms_norm(x)

    def function(x):
        (model := Model())(x)
        return model.hidden

    harness.assert_close(harness.run("cpu", function, X, kernels=["fwd"]), rms_norm(X))


def test_what_was_stored_before_an_error_gets_its_value():
    def step(state, x):
        state["seen"] = rms_norm(x)
        raise KeyError("the model's own")

    state = {}
    with pytest.raises(KeyError, match="the model's own"):
        fuse(step)(state, X)
    harness.assert_close(state["seen"], rms_norm(X))


@pytest.mark.parametrize("kind", [Slotted, lambda seen: types.SimpleNamespace(seen=[seen])])
def test_a_result_that_hides_an_array_from_jax_is_refused(kind):
    with pytest.raises(TypeError, match=r"in pytrees.* (Slotted|SimpleNamespace) is not one"):
        fuse(lambda x: (1, kind(rms_norm(x))))(X)
    assert fuse(lambda x: (rms_norm(x), kind(3)))(X)[1] == kind(3)


@pytest.mark.parametrize("part", ["submodule", "Variable"])
def test_a_replaced_part_of_an_nnx_module_is_left_as_it_was(nnx, part):
    def replace(model, x):
        new = nnx.Linear(6, 2, rngs=nnx.Rngs(1))
        if part == "submodule":
            model.layers[0] = new
        else:
            model.layers[0].kernel = new.kernel
        return model(rms_norm(x))

    ours, theirs = (nnx.Sequential(nnx.Linear(6, 2, rngs=nnx.Rngs(0))) for _ in range(2))
    old = ours.layers[0].kernel
    weights = np.array(old[...])
    harness.assert_close(fuse(replace)(ours, X), replace(theirs, X))
    harness.assert_close(ours(X), theirs(X))
    assert ours.layers[0].kernel is not old and (old[...] == weights).all()


def test_a_dict_that_holds_an_nnx_module_is_updated_too(nnx):
    def step(state, x):
        state["seen"] = state["norm"](x)
        return state, nnx.Param(state["seen"])

    norm = nnx.RMSNorm(6, rngs=nnx.Rngs(0))
    state = {"norm": norm}
    returned, new = fuse(step)(state, X)
    assert returned is state and state["norm"] is norm
    harness.assert_close([state["seen"], new[...]], [norm(X)] * 2)
