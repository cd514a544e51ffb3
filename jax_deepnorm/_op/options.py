"""What the caller asked for."""

import dataclasses
from typing import Literal, Self

Norm = Literal["layer", "rms"]
Save = Literal["inputs", "output"]


@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of a public function, once they are checked."""

    alpha: float  # Unless it is an operand.
    implementation: str | None = None
    epsilon: float = 0.0
    branch_factor: float = 1.0  # A static branch_scale, divided by 1 - dropout_rate.
    threshold: int = 0  # Dropout's, if there is a row_key.
    norm: Norm = "layer"
    return_sum: bool = False
    save: Save = "inputs"
    forward_mode: bool = False
    has_beta: bool = True  # Otherwise that operand is all zeros.

    def bare(self) -> Self:
        """For what is left once jnp has applied the factor and dropout, and has stored any h."""
        return dataclasses.replace(self, branch_factor=1.0, threshold=0, return_sum=False)
