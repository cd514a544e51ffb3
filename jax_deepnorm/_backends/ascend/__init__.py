"""The "ascend" backend: CANN's operators, offloaded from the CPU or resident under a plugin.

`backend` plans a call, `card` finds the card, and `probe` tries the operators on it before their
first use. `composed_rms` and `overflow` put jnp around the operators, for what they lack.
"""

from jax_deepnorm._backends.ascend.backend import Ascend

__all__ = ["Ascend"]
