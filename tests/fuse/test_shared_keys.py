"""Two draws from one key give one mask, by whichever routes the key reaches them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.random import fold_in, split

from jax_deepnorm import fuse
from tests.fuse.support import dropout, inputs, rms_norm

pytestmark = [pytest.mark.quick_compile, pytest.mark.versioned, pytest.mark.autodiff]
X = inputs((4, 16))[0]
EACH_KIND = pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])


def block(key, x=X):
    return rms_norm(x + dropout(jnp.sin(x), key))


def splitting_block(key):
    return block(split(fold_in(key, 1))[1])


def copied_by(copy, layer=block):
    return lambda keys: (layer(keys[0]), layer(copy(keys[0])))


def reversed_stack(layer):
    return lambda keys: (lax.map(layer, keys), lax.map(layer, keys[::-1])[::-1])


def unpacked(keys):
    _, second, _, _ = keys
    return block(second), block(keys[1])


def in_a_grid(keys):
    grid = jax.vmap(split)(keys)
    return lax.map(lambda row: block(row[1]), grid)[0], block(grid[0, 1])


def in_a_loops_condition(keys):
    key, first = keys[0], block(keys[1])

    def goes_on(state):
        return (state[0] < 1) & (jnp.abs(block(key) - state[1]).max() < 1e-4)

    start = 0, block(key)
    count, _ = lax.while_loop(goes_on, lambda state: (state[0] + 1, state[1] + first), start)
    return count, 1


SAME = {
    "a loop and an index": lambda keys: (lax.map(block, keys)[2], block(keys[2])),
    "a vmap and an index": lambda keys: (
        jax.vmap(block)(keys, jnp.stack([X] * 4))[2],
        block(keys[2]),
    ),
    "a reversed stack": reversed_stack(block),
    "a reversed stack that splits": reversed_stack(splitting_block),
    "unpacked": unpacked,
    "a part of a part": lambda keys: (block(keys[1:][0]), block(keys[1])),
    "jnp.split": lambda keys: (block(jnp.split(keys, 2)[1][0]), block(keys[2])),
    "a traced index": lambda keys: (block(keys[jnp.argmax(jnp.arange(3))]), block(keys[2])),
    "in a grid": in_a_grid,
    "in a loop's condition": in_a_loops_condition,
    "clone": copied_by(jax.random.clone),
    "clone, then split": copied_by(jax.random.clone, splitting_block),
    "device_put": copied_by(jax.device_put),
    "a barrier": copied_by(lax.optimization_barrier),
    "a checkpoint": copied_by(jax.checkpoint(lambda key: key)),
    "a new axis": copied_by(lambda key: key[None][0]),
    "stacked": copied_by(lambda key: jnp.stack([fold_in(key, 1), key])[1]),
}


@EACH_KIND
@pytest.mark.parametrize("name", SAME)
def test_a_model_that_repeats_a_mask_still_does(name, make_key):
    keys, fused = split(make_key(0), 4), fuse(SAME[name], dropout=True)
    for function in (SAME[name], fused):
        np.testing.assert_allclose(*jax.jit(function)(keys), atol=1e-5)
    assert "something else reads its key" in str(fused.report(keys))


@EACH_KIND
@pytest.mark.parametrize("takes_dropouts", [False, True])
def test_an_array_of_keys_may_be_unpacked_outside_jit(make_key, takes_dropouts):
    keys = split(make_key(0), 4)
    results = fuse(unpacked, dropout=takes_dropouts)(keys)
    np.testing.assert_allclose(results, unpacked(keys), atol=1e-5)


DIFFERENT = {
    "indices": lambda keys: [block(keys[index]) for index in (0, 1, 3)],
    "the last": lambda keys: (block(keys[0]), block(keys[-1])),
    "unpacked": lambda keys: [splitting_block(key) for key in keys],
    "a loop over the rest": lambda keys: (block(keys[0]), lax.map(block, keys[1:])),
    "halves": lambda keys: [lax.map(block, half) for half in jnp.split(keys, 2)],
    "rows in a loop": lambda keys: lax.map(
        lambda row: (block(row[0]), block(row[1])), jax.vmap(split)(keys)
    ),
    "one row twice": lambda keys: [block(jax.vmap(split)(keys)[0][index]) for index in (0, 1)],
    "folded": lambda keys: [block(fold_in(keys[0], number)) for number in (0, 1)],
}


@EACH_KIND
@pytest.mark.parametrize("name", DIFFERENT)
def test_different_keys_of_one_array_are_not_shared(name, make_key, request):
    if name == "the last" and jax.__version_info__ == (0, 8, 1):
        reason = "This JAX traces a negative index, which could then be any key's."
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    found = fuse(DIFFERENT[name], dropout=True).report(split(make_key(0), 4))
    assert len(found) > 1 and all("dropout" in entry.parts for entry in found), found
