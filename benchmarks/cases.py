"""What all benchmarks hold fixed, and how a peer's result is checked before it is timed."""

from collections.abc import Mapping

import jax
import numpy as np
from numpy.typing import ArrayLike

from tests.support import oracle

ALPHA, EPSILON = oracle.ALPHA, 1e-6
RATE = 0.1  # Of dropout.

# The speed targets are geometric means over these, in float32 and bfloat16.
MAIN_SHAPES = [(512, 256), (2048, 768), (4096, 1024), (8192, 4096), (65536, 64)]

DTYPES = {"float32": oracle.F32, "bfloat16": oracle.BF16, "float16": oracle.F16}

Case = Mapping[str, np.ndarray]  # `deep_norm`'s array arguments, by name.


def check_peer(results: Mapping[str, ArrayLike], case: Case, dy: object, **options: object) -> None:
    """Peers round h to 16 bits, so this only shows that they compute the same function."""
    found = {name: np.asarray(result) for name, result in results.items()}
    case = {"beta": np.zeros(1), **case}
    if case.pop("dropout_key", None) is not None:  # Each peer has its own mask, which dgx shows.
        keep = (found["dgx"] != 0) | (found["dx"] == 0)  # In 16 bits, dh itself may be 0.
        assert abs(1 - keep.mean() - RATE) < 0.01, f"it keeps {keep.mean()} of the branch"
        case["gx"] = keep * (case["gx"] + case.pop("branch_bias")) / (1 - RATE)
    if case["x"].ndim == 2:  # The first rows are enough.
        found, case, dy = jax.tree.map(lambda a: a[:64] if a.ndim == 2 else a, (found, case, dy))
    formula = {name: options[name] for name in options.keys() & oracle.FORMULA - {"return_sum"}}
    references, _ = oracle.solve_case(case, dy, h=found.get("h"), **formula)
    for name in found.keys() & {"y", "h", "dx" if "dx" in found else "dgx"}:
        error = oracle.error(found[name], references[name])
        assert error < 2e-2, f"{name} is off by {error}"
