"""One call of a fused function: trace it, rewrite it, run it, and warn of what was missed."""

import dataclasses
import itertools
import sys
import traceback
import warnings
from pathlib import Path

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jax_deepnorm import _backends
from jax_deepnorm._backends import Implementation
from jax_deepnorm._call.unfused import is_unfused
from jax_deepnorm._fuse import bodies, nnx_state, rewriting, tracing, trees
from jax_deepnorm._fuse.keys import Keys
from jax_deepnorm._fuse.report import DIFFERENTIATED, UNFUSED, Report
from jax_deepnorm._fuse.tracing import Call


@dataclasses.dataclass(frozen=True)
class Fuser:
    implementation: Implementation | None
    dropout: bool
    _warned: set[str] = dataclasses.field(default_factory=set, compare=False, repr=False)

    def run(self, call: Call) -> object:
        if is_off():
            return call.run()
        reports: list[Report] = []

        def rewritten(program: ClosedJaxpr) -> list[object]:
            body, entries = self._rewrite(program, call)
            reports.append(Report(entries))
            return bodies.evaluate(body.program if body else program)

        result = nnx_state.evaluated(call.unbound(), rewritten)
        self._warn(call.fn, *reports)
        return result

    def report(self, call: Call) -> Report:
        program = tracing.program_of(nnx_state.run_on_copies, call.unbound())
        entries = self._rewrite(program, call).entries
        reason = _why_off()
        return Report(entry.left_alone(reason) if reason else entry for entry in entries)

    def _rewrite(self, program: ClosedJaxpr, call: Call) -> rewriting.Rewritten:
        name = _backends.resolve(self.implementation, np.dtype(np.float32), split_rows=False)
        request = rewriting.Request(self.implementation, _backends.here(name).takes_the_sum)
        # Arguments are constants here too, but must count as traced, as they are under `jit`.
        if scalars := bodies.closed_over(program):
            given = set(map(id, trees.take_out(call.unbound(), trees.is_leaf)[0]))
            scalars = {var: value for var, value in scalars.items() if id(value) not in given}
        return rewriting.rewrite(
            program, request, scalars, Keys.of(program) if self.dropout else None
        )

    def _warn(self, fn: object, found: Report) -> None:
        if any(entry.reason == DIFFERENTIATED for entry in found):
            problem = (
                "left norms alone in {}, because they are already differentiated. Fuse the loss, "
                "and not the training step: jax.grad(fuse(loss))."
            )
        elif not any(entry.fused for entry in found):
            problem = (
                "changed nothing in {}. Fuse the function that runs the model, and see the reasons "
                "below for any norm that was found."
            )
        else:
            return
        if problem not in self._warned:
            self._warned.add(problem)
            name = getattr(fn, "__name__", type(fn).__name__)
            message = f"jax_deepnorm.fuse {problem.format(name)}\n{found}"
            warnings.warn(message, stacklevel=_users_stack_level())


def _users_stack_level() -> int:
    """That of the first caller outside JAX and this package, counted from our own caller."""
    libraries = Path(jax.__file__).parent, Path(__file__).parents[1]
    frames = traceback.walk_stack(sys._getframe(1))
    files = (Path(frame.f_code.co_filename) for frame, _ in frames)
    return 1 + len(
        list(itertools.takewhile(lambda f: any(map(f.is_relative_to, libraries)), files))
    )


def is_off() -> bool:
    """Whether a function must now run as it is written."""
    return bool(_why_off()) or _checks_each_step()


def _why_off() -> str:
    if is_unfused():
        return UNFUSED
    return "jax.disable_jit() is in force" if jax.config.values["jax_disable_jit"] else ""


def _checks_each_step() -> bool:
    """Whether `debug_nans` or `debug_infs` is on outside `jit`, as when JAX runs a call again.

    A traced program forgets where such a check was off, as it is inside `jnp.var`. So only the
    function itself raises in the right places.
    """
    is_on = jax.config.values["jax_debug_nans"] or jax.config.values["jax_debug_infs"]
    return bool(is_on) and not tracing.is_traced(jax.lax.iota("int32", 1))
