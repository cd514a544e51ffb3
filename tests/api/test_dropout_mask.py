"""The mask's bits, which never change, and their statistics."""

import contextlib
import hashlib

import jax
import numpy as np
import pytest

from jax_deepnorm import deep_norm, dropout_mask
from jax_deepnorm._op import dropout
from tests.support import oracle

KEY = jax.random.key(7)

# The counter, the key and the result for threefry2x32 with 13 rounds, from Random123's kat_vectors.
PUBLISHED = [
    "00000000 00000000 00000000 00000000 9d1c5ec6 8bd50731",
    "ffffffff ffffffff ffffffff ffffffff fd36d048 2d17272c",
    "243f6a88 85a308d3 13198a2e 03707344 ba3e4725 f27d669e",
]


@pytest.mark.parametrize("line", PUBLISHED)
def test_the_published_vectors(line):
    counter, key, result = np.uint32([int(word, 16) for word in line.split()]).reshape(3, 2)
    np.testing.assert_array_equal(jax.jit(dropout.threefry)(tuple(key), tuple(counter)), result)
    np.testing.assert_array_equal(oracle.threefry(key, *counter), result)


def test_the_first_four_elements_take_the_first_published_vector():
    for column, bits in enumerate([0x5EC6, 0x9D1C, 0x0731, 0x8BD5]):
        kept = [dropout_mask(jax.random.key(0), n / 2**16, [4])[column] for n in (bits, bits + 1)]
        assert kept == [True, False]


@pytest.mark.parametrize(("shape", "ndim"), [((3,), 1), ((4, 5, 67), 1), ((4, 5, 7), 2)], ids=str)
def test_matches_the_oracle_with_typed_and_raw_keys(shape, ndim):
    words = np.uint32([0xDEADBEEF, 0xFFFFFFFF])
    for key in (words, jax.random.wrap_key_data(words)):
        keep = dropout_mask(key, 0.3, shape, feature_ndim=ndim)
        np.testing.assert_array_equal(keep, oracle.mask(words, 0.3, shape, ndim), strict=True)


@pytest.mark.parametrize(
    ("kind", "digest"), [("threefry2x32", "4e7aab330df63bd2"), ("rbg", "8e924ee9b703c57f")]
)
def test_the_released_bits(kind, digest):
    words = np.arange(1, 5 if kind == "rbg" else 3, dtype=np.uint32)
    keep = dropout_mask(jax.random.wrap_key_data(words, impl=kind), 0.1, (3, 100, 1001))
    assert hashlib.sha256(np.packbits(keep)).hexdigest()[:16] == digest


def test_every_word_of_a_long_key_counts():
    keys = np.eye(5, 4, dtype=np.uint32)
    assert len({dropout_mask(key, 0.5, [256]).tobytes() for key in keys}) == 5


@pytest.mark.parametrize(("rate", "slack"), [(0.1, 4e-4), (0.001, 4e-5), (0, 0), (1, 0)])
def test_the_share_dropped(rate, slack):
    assert abs(1 - np.mean(np.asarray(dropout_mask(KEY, rate, (4096, 4096)))) - rate) <= slack


def test_every_rate_that_is_taken_keeps_the_branchs_mean():
    """Where the key's bits take every value equally often, the share kept is known exactly."""
    ones, taken = np.ones((4096, 16), np.float32), []
    for rate in [0.1, 0.98, 0.99, 0.995, 0.999, 65529 / 65536]:
        dropout = {"dropout_rate": rate, "dropout_key": KEY}
        with contextlib.suppress(ValueError):
            gain = deep_norm(ones, ones, alpha=0, return_sum=True, **dropout)[1].max()
            taken.append(rate)
            assert gain * np.mean(np.arange(2**16) >= rate * 2**16) == pytest.approx(1, abs=1e-3)
    assert taken == [0.1, 0.98, 0.99, 65529 / 65536]


@pytest.mark.parametrize("generator", jax.config.meta["jax_default_prng_impl"][2]["enum_values"])
def test_a_raw_key_of_any_default_generator_gives_the_typed_keys_mask(generator):
    with jax.default_prng_impl(generator):
        raw, typed = jax.random.PRNGKey(3), jax.random.key(3)
        np.testing.assert_array_equal(*(dropout_mask(key, 0.5, [256]) for key in (raw, typed)))
        with pytest.raises(ValueError, match="must be a single key"):
            dropout_mask(jax.random.split(raw), 0.5, [256])


def test_neighbouring_rows_columns_and_keys_are_uncorrelated():
    keys = jax.vmap(jax.random.key)(np.arange(16))  # Seeds that differ in a bit or two.
    keep = np.asarray(jax.vmap(lambda key: dropout_mask(key, 0.5, (256, 1024)))(keys))
    for axis in range(3):
        for lag in (1, 2, 3, 4, 7):
            agreeing = np.mean(keep == np.roll(keep, lag, axis))
            assert abs(agreeing - 0.5) < 4.5 * 0.5 / np.sqrt(keep.size)
    assert len({row.tobytes() for row in keep.reshape(-1, 1024)}) == 16 * 256


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rate": 1.5}, ValueError, "rate must be from 0 to 1, got 1.5"),
        ({"key": None}, ValueError, "dropout needs a key"),
        ({"key": 0}, TypeError, "key must be a JAX key.* got int"),
        ({"shape": 8}, TypeError, "shape must be a sequence of sizes"),
        ({"shape": (2, -1)}, TypeError, "shape must be a sequence of sizes"),
        ({"shape": ()}, ValueError, "feature_ndim must count"),
        ({"feature_ndim": 0}, ValueError, "feature_ndim must count .* from 1 to 2; got 0"),
        ({"shape": (2**16, 2**16, 1)}, ValueError, r"fewer than 2\^32 rows"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        dropout_mask(**{"key": KEY, "rate": 0.5, "shape": (2, 8)} | change)
