"""`python -m jax_deepnorm`: prints versions and backends, and checks each one that can run."""

import importlib.metadata
import os
import platform
import signal
import sys

import jax

from jax_deepnorm import _self_check, backends
from jax_deepnorm._backends.choice import TABLE, VARIABLE


def _verdict(name: str, available: bool, details: str) -> tuple[str, str]:
    if not available:
        return "FAILED" if os.environ.get(TABLE[name].setting or "") else "unavailable", details
    try:
        _self_check.check(TABLE.get(name))
    except Exception as error:  # Report it, and go on to the other backends.
        return "FAILED", f"{error} ({details.splitlines()[0]})"
    return "ok", details


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _main() -> int:
    print(*(f"{name} {_version(name)}," for name in ("jax_deepnorm", "jax", "jaxlib")), end=" ")
    print(f"Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    try:
        jax.devices()
    except Exception as error:  # JAX raises several kinds, and some have no message.
        setting = f"JAX_PLATFORMS={os.environ.get('JAX_PLATFORMS', '')}"
        print(f"FAILED: JAX cannot start with {setting}: {error!r}")
        print("Install the plugin for that platform, or set JAX_PLATFORMS=cpu.")
        return 1
    rows: list[tuple[str, bool, str]] = list(backends())
    if chosen := os.environ.get(VARIABLE):
        rows.append(("default", True, f"{VARIABLE}={chosen}"))
    verdicts = {}
    for name, available, details in rows:
        verdicts[name], details = _verdict(name, available, details)
        print(f"{name:8}{verdicts[name]:13}" + details.replace("\n", "\n" + " " * 21), flush=True)
    return int("FAILED" in verdicts.values())


if __name__ == "__main__":
    if hasattr(signal, "SIGPIPE"):  # End quietly, as other programs do, when `head` stops reading.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.exit(_main())
