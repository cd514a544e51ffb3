"""The backends, and the choice among them. Importing this registers the primitives' lowering."""

from jax_deepnorm._backends import lowering
from jax_deepnorm._backends.choice import Implementation, resolve, takes_split_rows
from jax_deepnorm._backends.status import BackendStatus, backends, export_checks, here

__all__ = [
    "BackendStatus",
    "Implementation",
    "backends",
    "export_checks",
    "here",
    "resolve",
    "takes_split_rows",
]

lowering.register()
