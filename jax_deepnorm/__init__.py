"""DeepNorm, `LayerNorm(alpha*x + gx)`, as a fused JAX operation.

`fuse` puts the norms of any model on our kernels. `deep_norm` ends a sublayer, and `layer_norm` and
`rms_norm` are for norms with no residual sum. The modules `linen`, `nnx`, `equinox` and `keras`
have layers, and `deepnet` has DeepNet's recipe.
"""

from jax_deepnorm import deepnet
from jax_deepnorm._api import (
    deep_norm,
    deep_norm_fwd,
    deep_norm_grad,
    dropout_mask,
    layer_norm,
    rms_norm,
)
from jax_deepnorm._backends import backends, export_checks
from jax_deepnorm._call.unfused import unfused
from jax_deepnorm._fuse import fuse

__version__ = "0.3.0"

__all__ = [
    "backends",
    "deep_norm",
    "deep_norm_fwd",
    "deep_norm_grad",
    "deepnet",
    "dropout_mask",
    "export_checks",
    "fuse",
    "layer_norm",
    "rms_norm",
    "unfused",
]
