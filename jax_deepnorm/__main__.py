"""`python -m jax_deepnorm`: prints versions and backends, and checks each one that can run."""

import functools
import importlib.metadata
import platform
import sys
from typing import Any

import jax

from jax_deepnorm import _backends, _known_answer, backends, deep_norm_fwd, deep_norm_grad


def _check(name: str) -> None:
    device = jax.devices()[0] if name == "xla" else _backends.find_device(_backends.TABLE[name])[0]
    options: dict[str, Any] = {"alpha": _known_answer.ALPHA, "implementation": name}
    forward = functools.partial(deep_norm_fwd, epsilon=_known_answer.EPSILON, **options)
    _known_answer.check(forward, functools.partial(deep_norm_grad, **options), device)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _main() -> int:
    print(*(f"{name} {_version(name)}," for name in ("jax_deepnorm", "jax", "jaxlib")), end=" ")
    print(f"Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    failed = False
    for name, available, details in backends():
        verdict = "ok" if available else "unavailable"
        if available:
            try:
                _check(name)
            except Exception as error:  # Report it, and go on to the other backends.
                verdict, details, failed = "FAILED", f"{error} ({details})", True
        print(f"{name:8}{verdict:13}" + details.replace("\n", "\n" + " " * 21))
    return int(failed)


if __name__ == "__main__":
    sys.exit(_main())
