"""Runs a norm's operators on the card, to learn whether they work and whether it saturates."""

import functools
import os

import jax
import numpy as np

from jax_deepnorm._backends import known_answer
from jax_deepnorm._backends.ascend import card
from jax_deepnorm._backends.base import Backend, Call
from jax_deepnorm._ffi import modules
from jax_deepnorm._ffi.modules import NATIVE, Handlers, Unavailable
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.options import Norm, Options
from jax_deepnorm._op.signatures import BACKWARD, FORWARD, Arrays, Signature


def require(backend: type[Backend], platform: str, norm: Norm) -> None:
    """Registers the route's handlers, and raises Unavailable unless they give a known answer."""
    if platform == "cpu":
        _check_offload(backend, norm)
    elif failure := _plugin_failure(backend, platform, norm):
        raise Unavailable(
            f"the {platform} plugin did not run the {norm} norm's custom calls ({failure})"
            f"{_why_not(platform)}; to offload instead, put the arrays on jax.devices('cpu')"
        )


@functools.cache
def saturates(unguarded: type[Backend], platform: str, norm: Norm) -> bool:
    """The 310P always does, and an A2 or A3 can be set to.

    That setting binds each stream as it is created, and a plugin's stream is not ours. So CANN's
    present setting proves nothing, and we try an overflow. It gives y = 0 unless it saturates.
    """
    x, ones = np.resize([1e30, -1e30], known_answer.SHAPE), np.ones(known_answer.SHAPE[-1])
    forward = _operator(unguarded(), FORWARD, platform, norm)
    return bool(forward({"x": x, "gx": x, "gamma": ones, "beta": 0 * ones})["y"].any())


@functools.cache
def _check_offload(backend: type[Backend], norm: Norm) -> None:
    """Only success is remembered: a card that was out of memory may work later."""
    modules.register(backend.handlers)
    if failure := _failure(backend, "cpu", norm):
        raise Unavailable(f"the {norm} norm's operators failed a known-answer check ({failure})")


@functools.cache
def _plugin_failure(backend: type[Backend], platform: str, norm: Norm) -> str:
    """Some plugins accept a custom call and then silently drop it."""
    try:
        modules.register(Handlers(NATIVE, "ascend_resident", backend.name, card.PLUGINS[platform]))
    except Unavailable as reason:
        return str(reason)
    return _failure(backend, platform, norm)


def _failure(backend: type[Backend], platform: str, norm: Norm) -> str:
    """What went wrong when a norm's two operators ran on a known problem, or ""."""
    forward, backward = (_operator(backend(), each, platform, norm) for each in (FORWARD, BACKWARD))
    try:
        known_answer.check(norm, forward, backward)
    except Exception as error:  # Plugins raise types of their own.
        return f"{type(error).__name__}: {error}"
    return ""


def _operator(
    backend: Backend, signature: Signature, platform: str, norm: Norm
) -> known_answer.Operation:
    options = Options(known_answer.ALPHA, epsilon=known_answer.EPSILON, norm=norm)

    def run(arrays: Arrays) -> Arrays:
        types = {name: jax.typeof(array) for name, array in arrays.items()}
        call = Call(Operation.on(types, signature, options), types, platform)
        return backend.plan(call)(arrays)

    return known_answer.on_device(run, modules.local_device(platform))


def _why_not(platform: str) -> str:
    variable = "PJRT_NAMES_AND_LIBRARY_PATHS"
    if not any(entry.startswith(f"{platform}:") for entry in os.getenv(variable, "").split(",")):
        return ""
    return (
        f"; JAX hands no custom call to a plugin that is only listed in {variable}, "
        "so it needs a Python package that registers a custom call handler"
    )
