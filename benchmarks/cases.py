"""What is measured, and how a result is checked before it is timed."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tests.support import oracle

ALPHA, EPSILON = 1.75, 1e-6
RATE = 0.1  # Of dropout, in the block.

# The speed targets are geometric means over these, in float32 and bfloat16.
MAIN_SHAPES = {
    "small": (512, 256),
    "bert": (2048, 768),
    "medium": (4096, 1024),
    "large": (8192, 4096),
    "narrow": (65536, 64),
}
CPU_SHAPES = MAIN_SHAPES | {"one row": (1, 768), "odd": (2048, 1001), "very wide": (4, 2**20)}

DTYPES = {"float32": oracle.F32, "bfloat16": oracle.BF16, "float16": oracle.F16}

# How many activation arrays each pass must move: x, gx and y; dy, x, gx, dx and dgx.
ARRAYS = {"forward": 3, "backward": 5, "both": 8}


def solve(case: oracle.Inputs, form: str) -> dict[str, np.ndarray]:
    """For the function of this name. As in the models that use it, the RMS norm has no beta."""
    if form == "deep_norm":
        return oracle.solve(case, ALPHA, EPSILON)
    if form == "rms_norm":
        return oracle.solve(case._replace(gx=0, beta=0), 1, EPSILON, "rms")
    return oracle.solve(case._replace(gx=0), 1, EPSILON)


def check_peer(y: Any, dx: Any, case: oracle.Inputs, form: str = "deep_norm") -> None:
    """Peers round h to 16 bits, so this only shows that they compute the same function."""
    head = case._replace(x=case.x[:64], gx=case.gx[:64], dy=case.dy[:64])
    references = solve(head, form)
    for name, result in (("y", y), ("dx", dx)):
        error = oracle.error(np.asarray(result)[:64], references[name])
        assert error < 2e-2, f"{name} is off by {error}"


def bias(case: oracle.Inputs) -> np.ndarray:
    """The block's."""
    return case.beta[::-1].copy()


def check_block_peer(y: ArrayLike, dx: ArrayLike, dgx: ArrayLike, case: oracle.Inputs) -> None:
    """Each peer has a mask of its own, which dgx shows."""
    keep = (np.asarray(dgx) != 0) | (np.asarray(dx) == 0)  # In 16 bits, dh itself may be 0.
    assert abs(1 - keep.mean() - RATE) < 0.01, f"it keeps {keep.mean()} of the branch"
    check_peer(y, dx, case._replace(gx=keep * (case.gx + bias(case)) / (1 - RATE)))
