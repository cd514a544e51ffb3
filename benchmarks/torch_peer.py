"""Times PyTorch in a process of its own, since its spinning threads would disturb XLA's."""

import functools
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks import cases, timing

LIBRARY, NAMES = "PyTorch", ("torch", "torch.compile")


def _timers(
    case: cases.Case, dy: np.ndarray, options: Mapping[str, object], device: str
) -> dict[tuple[str, str], timing.Timer]:
    import torch
    from torch import Tensor
    from torch.nn import functional

    features = dy.shape[-1:]

    def eager(
        x: Tensor,
        gamma: Tensor,
        gx: Tensor | None = None,
        beta: Tensor | None = None,
        branch_bias: Tensor | None = None,
    ) -> Tensor:
        if branch_bias is not None:
            gx = functional.dropout(gx + branch_bias, cases.RATE)
        h = x if gx is None else torch.add(gx, x, alpha=cases.ALPHA)
        if options.get("norm") == "rms":
            return functional.rms_norm(h, features, gamma, cases.EPSILON)
        return functional.layer_norm(h, features, gamma, beta, cases.EPSILON)

    def tensor(array: np.ndarray) -> Tensor:
        return torch.tensor(array.astype("f"), device=device).to(getattr(torch, dy.dtype.name))

    inputs = {n: tensor(a).requires_grad_() for n, a in case.items() if n != "dropout_key"}
    moved, cotangent = list(inputs.values()), tensor(dy)

    def wait(_: object = None) -> None:
        getattr(torch, device).synchronize()

    def both(function: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        y = function(**inputs)
        return y, *torch.autograd.grad(y, moved, cotangent)

    def backward(function: Callable[..., Tensor], calls: int) -> float:
        seconds = 0.0
        for _ in range(calls):
            wait(y := function(**inputs))
            start = time.perf_counter()
            wait(torch.autograd.grad(y, moved, cotangent))
            seconds += time.perf_counter() - start
        return seconds / calls

    torch.compiler.reset()
    timers = {}
    for name, function in zip(NAMES, (eager, torch.compile(eager, dynamic=False)), strict=True):
        arrays = (each.detach().float().cpu().numpy() for each in both(function))
        results = dict(zip(["y", *(f"d{each}" for each in inputs)], arrays, strict=True))
        cases.check_peer(results, case, dy, **options)
        timers[name, "forward"] = timing.timer(functools.partial(function, **inputs), wait)
        timers[name, "backward"] = functools.partial(backward, function)
        timers[name, "both"] = timing.timer(functools.partial(both, function), wait)
    return timers


def _serve(connection: Connection, device: str) -> None:
    timers = {}
    while True:
        match connection.recv():
            case "load", case, dy, options:
                timers = _timers(case, dy, options, device)
                connection.send(None)
            case "time", key, calls:
                connection.send(timers[key](calls))
            case "quit":
                return


class TorchPeer:
    """The process is stopped whenever it is not being timed."""

    def __init__(self, device: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, device))
        self._process.start()

    def _ask(self, *request: Any) -> Any:
        os.kill(self._process.pid, signal.SIGCONT)
        self._connection.send(request)
        answer = self._connection.recv()
        os.kill(self._process.pid, signal.SIGSTOP)
        return answer

    def load(self, case: cases.Case, dy: np.ndarray, **options: object) -> None:
        self._ask("load", case, dy, options)

    def timers(self, phase: str) -> dict[str, timing.Timer]:
        return {name: functools.partial(self._ask, "time", (name, phase)) for name in NAMES}

    def close(self) -> None:
        if self._process.is_alive():
            os.kill(self._process.pid, signal.SIGCONT)
            self._connection.send("quit")
        self._process.join()
