"""`python -m jax_deepnorm`: prints versions and backends, and checks each one that can run.

On an NVIDIA GPU, it also times "cuda" beside "xla", and prints the setting to use.
"""

import functools
import importlib.metadata
import os
import platform
import signal
import sys
from typing import cast

import jax

from jax_deepnorm import backends, deep_norm, deep_norm_fwd, deep_norm_grad
from jax_deepnorm._backends import Implementation, known_answer
from jax_deepnorm._backends.base import Backend
from jax_deepnorm._backends.choice import TABLE, VARIABLE
from jax_deepnorm._backends.known_answer import ALPHA, EPSILON
from jax_deepnorm._backends.status import find_device
from jax_deepnorm._ffi.modules import local_device
from jax_deepnorm._op.signatures import Arrays
from jax_deepnorm._trial import answers, race


def _check(backend: Backend | None) -> None:
    """Raises if the backend gives a wrong answer. `None` checks what `implementation=None` runs."""
    name = cast(Implementation | None, backend and backend.name)

    def forward(arrays: Arrays) -> Arrays:
        return deep_norm_fwd(**arrays, alpha=ALPHA, epsilon=EPSILON, implementation=name)._asdict()

    def backward(arrays: Arrays) -> Arrays:
        return deep_norm_grad(**arrays, alpha=ALPHA, implementation=name)._asdict()

    def rms(arrays: Arrays) -> Arrays:
        x, gx, gamma, beta = arrays["x"], arrays["gx"], arrays["gamma"], arrays.get("beta")
        y = deep_norm(
            x, gx, gamma, beta, alpha=ALPHA, epsilon=EPSILON, norm="rms", implementation=name
        )
        return {"y": y}

    def rms_backward(arrays: Arrays) -> Arrays:
        _, vjp = jax.vjp(rms, {operand: arrays[operand] for operand in ("x", "gx", "gamma")})
        return {f"d{operand}": each for operand, each in vjp({"y": arrays["dy"]})[0].items()}

    device = find_device(backend)[0] if backend else jax.local_devices()[0]
    there = functools.partial(known_answer.on_device, device=device)
    if not backend or backend.has("layer"):
        known_answer.check("layer", there(forward), there(backward))
    if not backend or backend.has("rms"):
        known_answer.check("rms", there(rms), there(rms_backward))
    if backend and backend.on_trial:
        with jax.default_device(device):
            answers.check(name)


def _verdict(name: str, available: bool, details: str) -> tuple[str, str]:
    if not available:
        return "FAILED" if os.environ.get(TABLE[name].setting or "") else "unavailable", details
    try:
        _check(TABLE.get(name))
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
    for backend in (row for row in TABLE.values() if row.on_trial):
        if verdicts[backend.name] == "ok":
            with jax.default_device(find_device(backend)[0]):
                race.report()
        elif any(map(local_device, backend.platforms or ())):
            print(f"\nKeep the default on this GPU: leave {VARIABLE} unset.")
    return int("FAILED" in verdicts.values())


if __name__ == "__main__":
    if hasattr(signal, "SIGPIPE"):  # End quietly, as other programs do, when `head` stops reading.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.exit(_main())
