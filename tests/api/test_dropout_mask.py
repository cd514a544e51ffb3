"""The mask's bits, which never change, and their statistics."""

import hashlib

import jax
import numpy as np
import pytest

from jax_deepnorm import dropout_mask
from jax_deepnorm._rules import dropout
from tests.support import block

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
    np.testing.assert_array_equal(block.threefry(key, *counter), result)


def test_the_first_four_elements_take_the_first_published_vector():
    for column, bits in enumerate([0x5EC6, 0x9D1C, 0x0731, 0x8BD5]):
        kept = [dropout_mask(jax.random.key(0), n / 2**16, [4])[column] for n in (bits, bits + 1)]
        assert kept == [True, False]


@pytest.mark.parametrize(("shape", "ndim"), [((3,), 1), ((4, 5, 67), 1), ((4, 5, 7), 2)], ids=str)
def test_matches_the_oracle_with_typed_and_raw_keys(shape, ndim):
    words = np.uint32([0xDEADBEEF, 0xFFFFFFFF])
    for key in (words, jax.random.wrap_key_data(words)):
        keep = dropout_mask(key, 0.3, shape, feature_ndim=ndim)
        np.testing.assert_array_equal(keep, block.mask(words, 0.3, shape, ndim), strict=True)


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
