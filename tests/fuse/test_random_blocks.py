"""Random blocks are taken in whole. A near miss keeps its mask, or changes in nothing else."""

import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jax_deepnorm import fuse
from tests.fuse.support import RATE, assert_block, inputs, with_gradients, with_our_masks
from tests.fuse.test_random_spellings import MUTATIONS, SHAPE, Spelling, seeds
from tests.support import harness
from tests.support.oracle import BF16, F32

pytestmark = pytest.mark.quick_compile

KEEP = 1 - RATE
MASK_MUTATIONS = [
    lambda mask: ~mask,
    lambda mask: mask.swapaxes(0, 1),
    lambda mask: mask[::-1],
    lambda mask: jnp.broadcast_to(mask[:1], mask.shape),
    lambda mask: mask | (jnp.arange(SHAPE[-1]) == 0),
    lambda mask: lax.reshape(mask, mask.shape, (2, 1, 0)),
]


class Block:
    """A block whose every choice follows from a seed. Its step number `mutated` is changed."""

    def __init__(self, seed, mutated=None):
        self.seed, self.mutated = seed, mutated

    def step(self, array):
        """A change may also be that something else reads the step."""
        self.steps += 1
        if self.steps != self.mutated:
            return array
        if self.mutation.random() < 0.25:
            self.also.append(array.astype(F32))
            return array
        if array.dtype == bool:
            return self.mutation.choice(MASK_MUTATIONS)(array)
        return self.mutation.choice(MUTATIONS)(array, jnp.cos(self.x).astype(array.dtype) + 2)

    def one_of(self, *ways):
        return self.step(self.random.choice(ways)())

    def mask(self):
        def draw(*shape):
            return lambda key: jax.random.bernoulli(key, KEEP, shape)

        key, size = jax.random.key(self.seed), SHAPE[0]
        return self.one_of(
            lambda: draw(*SHAPE)(key),
            lambda: jax.vmap(draw(size, size))(jax.random.split(key, size)),
            lambda: jax.vmap(jax.vmap(draw(size)), 1)(jax.random.split(key, (size, size))),
        )

    def dropout(self, a):
        mask, step = self.mask(), self.step

        def select(*operands):  # A mutation may have left one of them smaller than the others.
            return lax.select(*jnp.broadcast_arrays(*operands))

        return self.one_of(
            lambda: select(mask, step(a / KEEP), step(jnp.zeros_like(a))),
            lambda: jnp.where(mask, step((1 / KEEP) * a), 0),
            lambda: step(jnp.where(mask, a, 0)) / KEEP,
            lambda: step(mask.astype(a.dtype) * a) / KEEP,
            lambda: a * step(step(mask.astype(a.dtype)) / KEEP),
        )

    def __call__(self, x, scale, shift):
        self.random = random.Random(self.seed)
        self.mutation = random.Random(f"{self.seed} {self.mutated}")
        self.x, self.steps, self.also = x, 0, []
        gx, bias = jnp.sin(x), self.step(jnp.cos(shift))
        gx = self.one_of(lambda: gx, lambda: gx + bias, lambda: jnp.broadcast_to(bias, SHAPE) + gx)
        stream = self.one_of(lambda: x, lambda: x.astype(F32))
        stream = self.one_of(lambda: stream, lambda: 1.75 * stream, lambda: stream / 2)
        branch = self.dropout(gx)
        h = self.one_of(lambda: stream + branch, lambda: branch + stream)
        before = self.random.choice([lambda: [], lambda: [jnp.sin(h)]])()
        y = Spelling(self.seed, features=1)(h, scale, shift)
        after = self.random.choice([lambda: [], lambda: [h], lambda: [h * y]])()
        return y, before, after, self.also


@seeds(10, 20)
def test_a_random_block_is_taken_in(first):
    for seed in range(first, first + 10):
        arrays = inputs(SHAPE, BF16 if seed % 3 == 0 else F32)
        (entry,) = fuse(Block(seed), dropout=True).report(*arrays)
        assert "dropout" in entry.parts, entry
        assert_block(lambda seed=seed: Block(seed), *arrays, parts=[" ".join(entry.parts)])


@seeds(10, 20)
def test_a_mutant_changes_in_nothing_but_its_mask(first):
    """Every step of each block is mutated in turn. Those whose block is taken in are run."""
    arrays, left_alone = inputs(SHAPE), 0
    for seed in range(first, first + 10):
        jax.eval_shape(original := Block(seed), *arrays)  # It counts the steps.
        mutants = [Block(seed, step + 1) for step in range(original.steps)]
        taken = [m for m in mutants if any(e.parts for e in fuse(m, dropout=True).report(*arrays))]
        left_alone += len(mutants) - len(taken)

        def all_of_them(*arrays, taken=taken, wrap=lambda mutant: fuse(mutant, dropout=True)):
            return [wrap(mutant)(*arrays) for mutant in taken]

        found = harness.run("cpu", with_gradients(all_of_them), *arrays)
        oracle = with_gradients(lambda *a, run=all_of_them: run(*a, wrap=with_our_masks))
        harness.assert_close(found, harness.jit(oracle)(*arrays), 1e-4)
    assert left_alone > 20  # Otherwise the mutations did little.
