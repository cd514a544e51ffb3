"""Each transform on several forms of the call: the values of plain jnp, with the kernels kept."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import forms, harness, oracle
from tests.support.forms import Form, row
from tests.support.harness import with_gradients, with_vjp
from tests.support.implementations import EVERY, on
from tests.support.oracle import ALPHA, BF16, F32
from tests.transforms.catalogue import TRANSFORMS, floats

pytestmark = pytest.mark.quick_compile

# Each kind of derivative has one row that is compiled as users compile it, and runs on jnp too.
OPTIMISED = {"also": "xla", "optimised": True}

# A row is a transform of catalogue.py, and a form of support/forms.py. It runs on "cpu", and on
# the backends in `also`, whose lowering differs there.
TABLE = [
    row("vmap of x", "extras pre-norm", also="gpu_jnp resident"),
    row("vmap of x", "alone", also="ascend gpu_jnp"),
    row("vmap of x", "adaLN", also="cuda gpu_jnp"),
    row("vmap of x", "by-row"),
    row("vmap of gx", "extras"),
    row("vmap of gamma", "extras pre-norm", also="cuda ascend"),
    row("vmap of gamma", "alone rms output", also="ascend"),
    row("vmap of gamma", "adaLN"),
    row("vmap of gamma", "by-row", slow=True),
    row("vmap of alpha", "extras"),
    row("vmap of branch_bias", "extras"),
    row("vmap of branch_scale", "extras"),
    row("vmap of dropout_key", "extras"),
    row("vmap of all", "extras sum", also="xla ascend"),
    row("vmap of a batch", "bare"),
    row("vmap of an ensemble", "output"),
    row("vmap of every subset", "bare", slow=True),
    row("vmap of no operand", "bare"),
    row("vmap along inner axes", "output"),
    row("vmap along a parameter's last axis", "bare"),
    row("ensemble of batches", "bare", also="gpu_jnp"),
    row("batch of ensembles", "output", also="gpu_jnp"),
    row("vmap of typed keys and scalars", "gated"),
    row("vmap of typed keys and scalars", "gated output"),
    row("one token at a time", "bare", also="cuda ascend"),
    row("one token at a time", "alone", also="cuda ascend gpu_jnp"),
    row("one token at a time", "alone forward_mode", also="gpu_jnp"),
    row("one token at a time", "extras output", slow=True),
    row("one token at a time", "extras sum", also="gpu_jnp"),
    row("one token at a time", "extras sum forward_mode"),
    row("scan", "bare", also="xla"),
    row("scan", "gated output", also="xla"),
    row("scan of checkpoint", "extras output"),
    row("scan of checkpoint", "extras forward_mode"),
    row("scan of checkpoint", "extras pre-norm"),
    row("scan of checkpoint", "alone rms output"),
    row("scan of checkpoint", "adaLN"),
    row("scan of checkpoint", "by-row", slow=True),
    row("cond", "bare"),
    row("cond", "extras output", slow=True),
    row("checkpoint saving nothing", "output"),
    row("checkpoint saving all", "output"),
    row("checkpoint saving products", "bare"),
    row("one jit, several gradients", "extras"),
    row("one jit, several gradients", "extras output"),
    row("one jit, several gradients", "extras sum"),
    row("vjp", "forward_mode", **OPTIMISED),
    row("jacrev", "bare"),
    row("jacrev", "forward_mode output", **OPTIMISED),
    row("transposed vjp", "extras", optimised=True),
    row("transposed vjp", "extras output forward_mode"),
    row("transposed vjp", "extras sum"),
    row("transposed vjp", "extras sum forward_mode"),
    row("hessian", "bare", slow=True, **OPTIMISED),
    row("hessian", "output forward_mode"),
    row("jvp of grad", "pre-norm", also="xla gpu_jnp", optimised=True),
    row("jvp of grad", "extras output"),
    row("jvp of grad", "extras sum"),
    row("jvp of grad", "alone forward_mode", also="xla"),
    row("jvp of grad", "alone rms output forward_mode"),
    row("jvp of grad", "adaLN forward_mode", slow=True),
    row("jvp of grad", "by-row forward_mode", slow=True),
    row("vjp of grad", "bare", **OPTIMISED),
    row("vjp of grad", "extras rms output"),
    row("vjp of grad", "extras sum", slow=True),
    row("vjp of grad", "gated forward_mode", slow=True),
    row("jvp", "extras forward_mode", **OPTIMISED),
    row("jvp", "gated pre-norm forward_mode"),
    row("jvp", "alone rms output forward_mode"),
    row("jvp", "adaLN forward_mode"),
    row("jvp", "by-row forward_mode"),
    row("jacfwd", "forward_mode", slow=True, **OPTIMISED),
    row("linearize", "forward_mode output", **OPTIMISED),
    row("transposed linearize", "forward_mode", **OPTIMISED),
    row("transposed linearize", "forward_mode output"),
    row("jvp of jvp", "forward_mode", **OPTIMISED),
    row("jvp of jvp", "forward_mode output"),
    row("grad of jvp", "forward_mode", **OPTIMISED),
    row("grad of jvp", "forward_mode output"),
    row("each operand alone", "extras forward_mode"),
    row("each operand alone", "extras forward_mode output", slow=True),
    row("each operand alone", "extras forward_mode sum", slow=True),
]


def assert_no_loop(compiled, implementation, most_calls):
    # The formulas have no calls, and XLA may loop over their sums.
    if not harness.is_jnp(implementation):
        assert compiled.as_text().count('custom_call_target="jax_deepnorm_') <= most_calls
        assert " while(" not in compiled.as_text()


@pytest.mark.parametrize(("name", "form"), TABLE)
def test_it_matches_plain_jnp(implementation, name, form):
    function, shape, kernels, most_calls = TRANSFORMS[name]
    (case, dy), (other, _) = form.inputs(shape), form.inputs(shape, seed=1)

    def transform(norm):
        return functools.partial(function, norm)

    compiled = harness.matches_plain(
        implementation, transform, case, dy, other, kernels=kernels, **form.options
    )
    if most_calls:
        assert_no_loop(compiled, implementation, most_calls)


def test_the_table_has_every_transform():
    assert {each.values[0] for each in TABLE} == TRANSFORMS.keys()


@pytest.mark.parametrize("axes", [(0, 0, None, None, 0), (None, 2, 1, None, None)], ids=str)
@on(*EVERY)
def test_vmap_of_the_primitives(implementation, axes):
    arrays = forms.along_new_axes(axes)
    function = jax.vmap(harness.both_primitives(implementation), axes)
    compiled = harness.compile_with(implementation, function, *arrays)
    assert_no_loop(compiled, implementation, most_calls=2)
    results = compiled(*arrays)
    for i in range(3):
        one = [a if axis is None else a.take(i, axis) for a, axis in zip(arrays, axes, strict=True)]
        result = {name: value[i] for name, value in results.items()}
        oracle.assert_within(result, oracle.solve(one, ALPHA), harness.bounds(implementation))


@on("cpu", "cuda", "ascend")
def test_many_large_groups(implementation):
    arrays = forms.along_new_axes((0, 0, 0, 0, 0), shape=(700, 260))
    harness.matches_plain(implementation, lambda norm: jax.vmap(with_vjp(norm)), *arrays)


@on(*EVERY)
def test_donated_buffers(implementation):
    case, function = oracle.inputs((4, 5, 24)), with_vjp(harness.ours(implementation))
    donated = [jnp.array(array) for array in case]
    compiled = harness.compile_with(implementation, function, *donated, donate_argnums=range(5))
    harness.assert_close(compiled(*donated), harness.jit(with_vjp(harness.plain))(*case))
    assert all(array.is_deleted() for array in donated)


@pytest.mark.parametrize("form", ["extras", "gated pre-norm", "extras sum forward_mode"])
def test_eager_calls_and_strict_promotion(form):
    form = Form.of(form)
    case, dy = form.inputs((3, 5, 72), dtype=BF16)
    dy = forms.cotangents(dy, **form.options)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        results = with_gradients(harness.ours(None, **form.options))(case, dy)
    oracle.assert_case_within(results, case, dy, **form.options)


@pytest.mark.parametrize("form", ["alone", "alone rms output", "adaLN", "by-row"])
def test_a_narrow_y_has_a_narrow_tangent_even_with_strict_promotion(form):
    form = Form.of(f"{form} forward_mode")
    (case, _), (other, _) = (form.inputs((4, 6, 24), seed=seed) for seed in (0, 1))

    def tangents(dtype):
        norm = harness.ours("cpu", dtype=dtype, **form.options)
        found = jax.jvp(lambda moved: norm(**case | moved), [floats(case)], [floats(other)])[1]
        return jax.tree.leaves(found)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        narrow, (wide, *of_h) = harness.jit(lambda: (tangents(BF16), tangents(F32)))()
    harness.assert_close(narrow, [np.asarray(wide).astype(BF16), *of_h], 2**-7)
