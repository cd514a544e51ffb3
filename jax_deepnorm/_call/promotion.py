"""Finds the dtype of a call's arithmetic, and which of its factors are static numbers."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_deepnorm._call import checks
from jax_deepnorm._op.signatures import Arrays, DType, compute_dtype


class Promoted(NamedTuple):
    arrays: dict[str, Array]  # With the factors that are arrays.
    static: dict[str, float]  # The factors that are numbers.
    wide: DType  # The dtype of the arithmetic.


def promote(
    arrays: Arrays, factors: Mapping[str, ArrayLike], y_dtype: DType | None = None
) -> Promoted:
    """`factors` holds alpha and `branch_scale`. A scalar factor never affects the wide dtype."""
    shaped = {name: value for name, value in factors.items() if getattr(value, "shape", ())}
    arrays = {**arrays, **checks.arrays(**shaped)}
    if y_dtype is not None and y_dtype == np.float64:
        wide: DType = np.dtype(np.float64)
    else:
        arrays = _narrow_weak_types(arrays)
        wide = compute_dtype(arrays.values())
    static = {}
    for name in factors.keys() - shaped.keys():
        if isinstance(factor := checks.scalar_factor(name, factors[name], wide), float):
            static[name] = factor
        else:
            arrays[name] = factor
    return Promoted(arrays, static, wide)


def _narrow_weak_types(arrays: dict[str, Array]) -> dict[str, Array]:
    """Under x64, weakly typed arrays become float32 beside strongly typed, narrower ones."""
    strong = [a.dtype for a in arrays.values() if not jax.typeof(a).weak_type]
    if not strong or np.float64 in strong:
        return arrays
    return {
        name: a.astype(np.float32) if a.dtype == np.float64 else a for name, a in arrays.items()
    }
