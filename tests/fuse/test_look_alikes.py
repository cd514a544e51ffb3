"""A dropout that only looks like a block's keeps its mask, and the report says why."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.fuse.block_parts import ARRAYS, KEEP, B, X, key_of, mapped, mask, post_norm
from tests.fuse.support import (
    assert_block,
    dropout,
    layer_norm,
    rms_norm,
)
from tests.support.oracle import BF16

pytestmark = pytest.mark.quick_compile


def summed_with(branch):
    return lambda x, w, b: layer_norm(x + branch(jnp.sin(x), key_of()), w, b)


def with_its_mask(x, w, b):
    keep = mask(x, key_of())
    return rms_norm(x + jnp.where(keep, jnp.sin(x) / KEEP, 0)) * keep


def with_its_result(x, w, b):
    return rms_norm(x + (gx := dropout(jnp.sin(x), key_of()))), gx


def in_both_terms(x, w, b):
    return rms_norm((gx := dropout(x, key_of())) + gx)


def with_its_key(x, w, b):
    return post_norm(x, w, b, key := key_of()) + jax.random.uniform(key, x.shape)


def with_its_key_outside(x, w, b):
    layer = jax.checkpoint(jax.jit(lambda *a: lax.cond(True, post_norm, post_norm, *a)))
    return dropout(layer(x, w, b, key := key_of()), key)


def with_its_key_made_in_two_loops(x, w, b):
    """As linen makes its keys. The gradient's loop cannot be fused, so neither may this one."""

    def stack(x):
        def layer(h, number):
            return post_norm(h, w, b, jax.random.fold_in(key, number)), None

        return lax.scan(layer, x, jnp.arange(2))[0]

    key = key_of()
    return stack(x), jax.grad(lambda x: jnp.sin(stack(x)).sum())(x)


def with_the_sum_as_its_shift(x, w, b):
    h = x[0, 0] + dropout(w, key_of())
    return rms_norm(h.reshape(1, 4)) + h


def with_a_late_scale(x, w, b):
    h = x + dropout(jnp.sin(x), key_of())
    return rms_norm(h, jnp.tanh(h.mean((0, 1))))


def by_hand(keep, shape=X.shape, fill=0, divisor=KEEP):
    def branch(x, key):
        return jnp.where(jax.random.bernoulli(key, keep(x), shape), x / divisor, fill)

    return summed_with(branch)


ELSEWHERE = "not followed directly"
LOOK_ALIKES = {
    "stochastic depth": (by_hand(lambda _: KEEP, shape=(4, 1, 1)), "for each element"),
    "one key under vmap": (lambda *a: mapped(post_norm, (0, None))(*a, key_of()), "each element"),
    "a transposed mask": (summed_with(lambda x, k: mask(x, k).T * x / KEEP), "each element"),
    "another fill": (by_hand(lambda _: KEEP, fill=-1), "to 0"),
    "the other elements": (summed_with(lambda x, k: jnp.where(mask(x, k), 0, x / KEEP)), "to 0"),
    "another factor": (by_hand(lambda _: KEEP, divisor=0.71), "does not divide"),
    "no factor": (summed_with(lambda x, key: mask(x, key) * x), "does not divide"),
    "a factor after it": (summed_with(lambda x, key: 0.5 * dropout(x, key)), "does not divide"),
    "a traced rate": (by_hand(lambda x: KEEP + 0 * x[0, 0, 0]), "rate is traced"),
    "nearly all dropped": (by_hand(lambda _: 1e-4, divisor=1e-4), "close to 1"),
    "a bias after it": (summed_with(lambda x, key: dropout(x, key) + B), ELSEWHERE),
    "a cast that rounds": (summed_with(lambda x, k: dropout(x, k).astype(BF16)), ELSEWHERE),
    "of the sum": (lambda x, w, b: rms_norm(dropout(x + jnp.sin(x), key_of())), ELSEWHERE),
    "a difference": (lambda x, w, b: rms_norm(x - dropout(jnp.sin(x), key_of())), ELSEWHERE),
    "its mask is read": (with_its_mask, "its mask or its result"),
    "its result is read": (with_its_result, "its mask or its result"),
    "in both terms": (in_both_terms, "its mask or its result"),
    "its key is read": (with_its_key, "its key"),
    "its key is made twice": (lambda *a: dropout(post_norm(*a, key_of()), key_of()), "its key"),
    "its key is read outside": (with_its_key_outside, "its key"),
    "its key is made in two loops": (with_its_key_made_in_two_loops, "its key"),
    "the sum is its shift": (with_the_sum_as_its_shift, "one call could not"),
    "a late scale": (with_a_late_scale, "before the norm's scale"),
    "two axes": (
        lambda x, w, b: jax.nn.standardize(x + dropout(jnp.sin(x), key_of()), (1, 2)),
        "several axes",
    ),
}


@pytest.mark.filterwarnings("ignore:jax_deepnorm.fuse left norms alone")
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_keeps_its_mask_and_the_report_says_why(name):
    function, reason = LOOK_ALIKES[name]
    count = 2 if name == "its key is read outside" else 1
    found = assert_block(lambda: function, *ARRAYS, parts=[""] * count, bound=1e-4)
    assert reason in str(found).partition("A dropout keeps its own mask: ")[2]


def test_a_function_that_only_has_bernoullis_name_is_no_draw():
    @jax.jit
    def _bernoulli(key, p):
        return jax.random.uniform(key, X.shape) > p

    function = summed_with(lambda x, key: jnp.where(_bernoulli(key, KEEP), x / KEEP, 0))
    assert_block(lambda: function, *ARRAYS, parts=[""])
