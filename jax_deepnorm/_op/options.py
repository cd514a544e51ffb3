"""What the caller asked for."""

import dataclasses
from typing import Literal, Self

Norm = Literal["layer", "rms"]
Save = Literal["inputs", "output"]


@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of a public function, once they are checked."""

    alpha: float  # Ignored if alpha is an array, which is then an operand.
    implementation: str | None = None
    epsilon: float = 0.0
    branch_factor: float = 1.0  # A static branch_scale, divided by 1 - dropout_rate.
    threshold: int = 0  # Dropout keeps an element whose 16 random bits are at least this.
    norm: Norm = "layer"
    return_sum: bool = False
    save: Save = "inputs"
    forward_mode: bool = False
    has_beta: bool = True  # False if the caller gave no beta. The beta operand is then all zeros.
    # The call replaces a norm that someone else wrote, and so must behave as that did. A row whose
    # squares overflow gets a mean and an rstd of 0, in place of NaN, and no array gets a name that
    # a `jax.checkpoint` policy could save.
    is_replacement: bool = False

    def bare(self) -> Self:
        """The options for the norm alone, if jnp does `branch_factor`, dropout and `return_sum`."""
        return dataclasses.replace(self, branch_factor=1.0, threshold=0, return_sum=False)
