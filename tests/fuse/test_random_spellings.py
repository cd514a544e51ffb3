"""Random spellings of a norm are fused. Mutated, they keep their values and gradients."""

import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jax_deepnorm import fuse
from tests.fuse.support import EPSILON, assert_fused, assert_same, inputs
from tests.support import harness
from tests.support.oracle import BF16, F16, F32

pytestmark = pytest.mark.quick_compile

SHAPE = (4, 4, 4)


def swapped(a, first, second):
    return a.swapaxes(first, second) if a.ndim > max(first, second) else a[::-1]


# Each changes one step of a spelling. Some leave a norm, such as another x, or another scale.
MUTATIONS = [
    lambda a, _: a * 1.25,
    lambda a, _: a + 0.25,
    lambda a, _: a * a,
    lambda a, _: jnp.abs(a),
    lambda a, _: jnp.maximum(a, 0),
    lambda a, _: jnp.maximum(a, 0.75),
    lambda a, _: lax.stop_gradient(a),
    lambda a, _: swapped(a, 0, 1),
    lambda a, _: swapped(a, 0, 2),
    lambda a, _: swapped(a, 1, 2),
    lambda a, _: a.reshape(a.shape[::-1]),
    lambda a, _: a.mean(0, keepdims=True),
    lambda a, _: a.mean(-1, keepdims=True),
    lambda a, _: a.astype(jnp.float8_e4m3fn).astype(a.dtype),
    lambda a, _: a.astype(jnp.int32).astype(a.dtype),
    lambda a, _: lax.reduce_precision(a, 8, 3),
    lambda a, other: a * other,
    lambda a, other: a + other,
    lambda a, other: a * 0 + other,
]


class Spelling:
    """A norm whose every choice follows from a seed. Its step number `mutated` is changed."""

    def __init__(self, seed, features, mutated=None):
        self.seed, self.axes, self.mutated = seed, tuple(range(3 - features, 3)), mutated

    def is_mutated(self):
        self.steps += 1
        return self.steps == self.mutated

    def step(self, array):
        if not self.is_mutated():
            return array
        return self.mutation.choice(MUTATIONS)(array, jnp.cos(self.x).astype(array.dtype) + 2)

    def one_of(self, *ways):
        return self.step(self.random.choice(ways)())

    def square(self, a):
        other = self.step(a)
        return self.one_of(
            lambda: jnp.square(a), lambda: a * other, lambda: a**2, lambda: jnp.power(a, 2.0)
        )

    def axes_and_width(self):
        axes = (
            self.mutation.choice([(0,), (1,), (0, 2), (1, 2), (2,)])
            if self.is_mutated()
            else self.axes
        )
        width = SHAPE[0] ** len(self.axes)
        return axes, width - 1 if self.is_mutated() else width

    def mean(self, a):
        a, (axes, width) = jnp.broadcast_to(a, SHAPE), self.axes_and_width()
        restored = (0, 1)[: len(axes)] if self.is_mutated() else axes
        shape = [1 if axis in restored else size for axis, size in enumerate(SHAPE)]
        return self.one_of(
            lambda: a.mean(axes, keepdims=True),
            lambda: jnp.expand_dims(a.sum(axes) / width, restored),
            lambda: a.sum(axes).reshape(shape) * (1 / width),
            lambda: jnp.broadcast_to(a.mean(axes).reshape(shape), SHAPE),
        )

    def variance(self, x, mean):
        def fast():
            return self.step(self.mean(self.square(x)) - self.square(mean))

        def by_jnp():
            axes, width = self.axes_and_width()
            whole = jnp.broadcast_to(x, SHAPE)
            return whole.var(axes, keepdims=True, ddof=width % 2)

        return self.one_of(
            lambda: self.mean(self.square(self.step(x - mean))),
            lambda: jnp.maximum(0, fast()),
            fast,
            by_jnp,
        )

    def __call__(self, x, scale, shift):
        self.random, self.mutation = (
            random.Random(self.seed),
            random.Random(f"{self.seed} {self.mutated}"),
        )
        self.x, self.steps, dtype = x, 0, x.dtype
        wide = self.one_of(lambda: x, lambda: x.astype(F32))
        x = self.one_of(lambda: x, lambda: wide)
        is_centred = self.random.random() < 0.5
        if is_centred:
            mean = self.mean(wide)
            spread = self.variance(wide, mean)
        else:
            mean, spread = jnp.zeros((), wide.dtype), self.mean(self.square(wide))
        spread = self.step(spread + EPSILON)
        rstd = self.one_of(
            lambda: lax.rsqrt(spread),
            lambda: jnp.reciprocal(self.step(jnp.sqrt(spread))),
            lambda: 1 / jnp.sqrt(spread),
            lambda: spread**-0.5,
        )
        scale = self.one_of(
            lambda: scale, lambda: 1 + scale, lambda: jnp.broadcast_to(scale, SHAPE)
        )

        def multiplied_out(inverse):
            return x * inverse - self.step(mean * inverse)

        y = self.one_of(
            lambda: self.step(self.step(x - mean) * rstd).astype(dtype) * scale,
            lambda: self.step(x - mean) * self.step(rstd * scale),
            lambda: self.step((x - mean) * scale) * rstd,
            lambda: (x - mean) / jnp.sqrt(spread) * scale,
            lambda: multiplied_out(rstd * scale) if is_centred else x * scale * rstd,
        )
        return self.one_of(lambda: y, lambda: y + shift).astype(dtype)


def seeds(quick, more):
    """A case takes ten seeds."""
    slow = (pytest.param(first, marks=pytest.mark.slow) for first in range(quick, quick + more, 10))
    return pytest.mark.parametrize("first", [*range(0, quick, 10), *slow])


@seeds(10, 30)
def test_a_random_spelling_is_fused(first):
    for seed in range(first, first + 10):
        features, dtype = 1 + seed % 2, BF16 if seed % 3 == 0 else F32
        assert_fused(Spelling(seed, features), *inputs(SHAPE, dtype, features))


FAR = 1e6  # Here float32 has steps of 1/16, so a mean that is taken too early is visibly off.

# A step of the model's own before its norm, with the offset and dtype of an x that shows its loss.
OWN_STEPS = [
    (lambda x: x - FAR, FAR, F32),
    (lambda x: -FAR + x, FAR, F32),
    (lambda x: x - jnp.floor(x.mean()), FAR, F32),
    (lambda x: x - x[..., :1], FAR, F32),
    (lambda x: x - jnp.full(SHAPE[-1], FAR), FAR, F32),
    (lambda x: x.astype(BF16).astype(F32), 10, F16),
    (lambda x: x.astype(F16).astype(F32), 10, F32),
    (lambda x: (x - 0.3).astype(BF16).astype(F32), 10, F32),
]


@seeds(10, 30)
def test_the_models_own_steps_before_a_norm_stay(first):
    """It must give the very numbers that it gives if it cannot see those steps."""
    for seed in range(first, first + 10):
        features, (step, offset, dtype) = 1 + seed % 2, OWN_STEPS[seed % len(OWN_STEPS)]
        x, scale, shift = inputs(SHAPE, features=features)
        x, norm = (x + offset).astype(dtype), Spelling(seed, features)

        def whole(x, scale=scale, shift=shift, norm=norm, step=step):
            return norm(step(x), scale, shift)

        found = harness.run("cpu", fuse(whole), x, kernels=["fwd"])
        harness.assert_close(found, fuse(norm)(step(jnp.asarray(x)), scale, shift), 1e-6)


@seeds(10, 30)
def test_a_mutant_keeps_its_values_and_gradients(first):
    """Every step of each spelling is mutated in turn. Only those that are fused need to be run."""
    left_alone = 0
    for seed in range(first, first + 10):
        features = 1 + seed % 2
        arrays, original = inputs(SHAPE, features=features), Spelling(seed, features)
        jax.eval_shape(original, *arrays)  # It counts the steps.
        mutants = [Spelling(seed, features, step + 1) for step in range(original.steps)]
        fused = [each for each in mutants if any(e.fused for e in fuse(each).report(*arrays))]
        left_alone += len(mutants) - len(fused)
        if fused:
            assert_same(lambda *a, fused=fused: [each(*a) for each in fused], *arrays, bound=1e-4)
    assert left_alone > 30  # Otherwise the mutations did little.
