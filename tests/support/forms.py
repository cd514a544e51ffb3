"""The forms that a call can take, and inputs for each.

A *case* is a dict of `deep_norm`'s array arguments. One with no gx is `layer_norm`'s or
`rms_norm`'s.
"""

from typing import NamedTuple

import numpy as np
import pytest

from tests.support import oracle
from tests.support.implementations import on
from tests.support.oracle import BF16, F32

# Each array's shape. "G" is one row. "B" has a value for each example, and "BG" a row for each.
# "T" has a value for each token, and "TG" a row for each position in an example.
FUSED = {"alpha": "G", "branch_bias": "G", "branch_scale": "G", "dropout_key": ()}
GATED = {"alpha": (), "branch_bias": "G", "branch_scale": "B", "dropout_key": ()}
ADA_LN = dict.fromkeys(["gamma", "beta", "branch_scale"], "BG")
USUAL = {"branch_bias": "G", "dropout_key": ()}

RMS, SUM = {"norm": "rms"}, {"return_sum": True}
ALONE = {"has_branch": False}  # For `inputs`.
PRE_NORM = RMS | SUM | {"alpha": 1}


def inputs(
    shape,
    options=FUSED,
    dtype=F32,
    gx_dtype=None,
    features=None,
    seed=0,
    y_dtype=None,
    has_branch=True,
):
    """A case, and dy."""
    *arrays, dy = bare = oracle.inputs(shape, dtype, gx_dtype, features=features, seed=seed)
    case, rng = dict(zip(bare._fields, arrays, strict=False)), np.random.default_rng([seed, 1])
    shapes = {"G": bare.gamma.shape, "B": shape[:1] + (1,) * (len(shape) - 1)}
    shapes["BG"] = shapes["B"][: -bare.gamma.ndim] + bare.gamma.shape
    shapes |= {"T": (*shape[:-1], 1), "TG": shape[1:]}
    for name, kind in options.items():
        if name == "dropout_key":
            case[name] = rng.integers(2**32, size=2, dtype=np.uint32)
        else:
            case[name] = np.asarray(rng.uniform(0.5, 2, shapes.get(kind, kind)), F32)
    if not has_branch:
        del case["gx"]
    return case, dy if y_dtype is None else dy.astype(y_dtype)


def cotangents(dy, return_sum=False, h_dtype=None, **_):
    """dy, and with `return_sum` a dh that is unlike it."""
    dh = np.roll(dy, 1) - dy.dtype.type(1)
    return (dy, dh if h_dtype is None else dh.astype(h_dtype)) if return_sum else dy


def along_new_axes(axes, size=3, shape=(4, 5, 24)):
    """`oracle.inputs`, with a new axis of different values in each array that has one."""
    case, others = oracle.inputs(shape), [oracle.inputs(shape, seed=seed) for seed in range(size)]
    return [
        array if axis is None else np.stack([other[i] for other in others], axis)
        for i, (array, axis) in enumerate(zip(case, axes, strict=True))
    ]


# The words that name a form. Each adds arrays beyond x, gx, gamma and beta, or static options.
_ONE_PLUS_GAMMA, _LAST_AXIS = {"zero_centered_gamma": True}, {"feature_ndim": 1}
WORDS = {
    "bare": ({}, {}),
    "alone": ({}, {}),  # It has no gx.
    "dropout": (USUAL, {}),
    "extras": (FUSED, {}),
    "gated": (GATED, {}),
    "adaLN": (ADA_LN | {"dropout_key": ()}, _LAST_AXIS | SUM | _ONE_PLUS_GAMMA),
    "by-row": ({"gamma": "TG", "alpha": "T", "dropout_key": ()}, _LAST_AXIS | SUM),
    "layer": ({}, {}),
    "rms": ({}, RMS),
    "sum": ({}, SUM),
    "pre-norm": ({}, PRE_NORM | _ONE_PLUS_GAMMA),
    "inputs": ({}, {}),
    "output": ({}, {"save": "output"}),
    "forward_mode": ({}, {"forward_mode": True}),
    "narrow-y": ({}, {"dtype": BF16}),
}


class Form(NamedTuple):
    arrays: dict
    options: dict
    has_branch: bool

    @classmethod
    def of(cls, words):
        """Such as "extras rms output"."""
        arrays, options = {}, {}
        for word in words.split():
            arrays, options = arrays | WORDS[word][0], options | WORDS[word][1]
        return cls(arrays, options, has_branch="alone" not in words.split())

    def inputs(self, shape, **settings):
        y_dtype = self.options.get("dtype")
        return inputs(shape, self.arrays, y_dtype=y_dtype, has_branch=self.has_branch, **settings)


def row(*values, also="", optimised=False, slow=False):
    """A row of a table of tests, whose last value names a form. It runs on "cpu" and on `also`.

    An `optimised` row stands for its kind of derivative, so it meets JAX's next autodiff too.
    """
    marks = [on("cpu", *also.split())]
    if optimised:
        marks += [pytest.mark.optimised, pytest.mark.autodiff]
    if slow:
        marks.append(pytest.mark.slow)
    name = ", ".join(map(str, values))
    return pytest.param(*values[:-1], Form.of(values[-1]), marks=marks, id=name)
