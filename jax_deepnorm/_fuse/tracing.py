"""Traces a call whatever its arguments and results are, and puts those results together again.

The traced function is a closure over the arguments, so Python values reach `fn` as they are, and
arrays become the program's constants. Only the arrays that it computes leave through the program.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jax_deepnorm._fuse.trees import Rebuild, take_out

Run = Callable[[ClosedJaxpr], Sequence[object]]  # Evaluates a program that has no arguments.

_Result = TypeVar("_Result")
_NNX_CONTEXT = "jax_deepnorm.fuse"


class Call(NamedTuple):
    fn: Callable[..., object]
    args: Sequence[object]
    kwargs: Mapping[str, object]

    def run(self) -> object:
        return self.fn(*self.args, **self.kwargs)

    def unbound(self) -> "Call":
        """The same call, with whatever a method or a partial holds moved among the arguments."""
        fn, args, kwargs = self
        if isinstance(fn, functools.partial):
            return Call(fn.func, (*fn.args, *args), {**fn.keywords, **kwargs}).unbound()
        if inspect.ismethod(fn):
            return Call(fn.__func__, (fn.__self__, *args), kwargs).unbound()
        return self


def through_a_program(call: Call, run: Run) -> object:
    """The call's result, with its traced program evaluated by `run`."""
    nnx, modules, with_modules = _nnx_objects(call.unbound())
    if nnx is None or not modules:
        return _evaluated(call.run, run)
    # nnx lets a module change only in the trace that made it, so `fn` gets copies. Only what it
    # changes is written back, because a module that it only reads may belong to an outer trace.
    with nnx.update_context(_NNX_CONTEXT):
        pure = nnx.to_tree(modules, ctxtag=_NNX_CONTEXT)

        def on_copies() -> tuple[object, object]:
            copies = nnx.from_tree(pure, ctxtag=_NNX_CONTEXT, is_inner=True)
            structure, before = nnx.graphdef(copies), _arrays_by_path(nnx, copies)
            result = with_modules(copies).run()
            _, objects, with_objects = _nnx_objects((copies, result))
            if nnx.graphdef(copies) != structure or len(objects) > len(copies):
                return with_objects(nnx.to_tree(objects, ctxtag=_NNX_CONTEXT))
            after = _arrays_by_path(nnx, copies)
            changed = [
                (path, variable)
                for path, variable in nnx.to_flat_state(nnx.state(copies))
                if list(map(id, after[path])) != list(map(id, before[path]))
            ]
            return nnx.from_flat_state(changed), result

        changes, result = found = _evaluated(on_copies, run)
        if isinstance(changes, nnx.State):
            nnx.update(modules, changes)
            return result
        # Their structure has changed, so nnx rebuilds them as it does after its own transforms.
        states, with_states = take_out(found, lambda node: isinstance(node, nnx.NodeStates))
        return with_states(nnx.from_tree(states, ctxtag=_NNX_CONTEXT, is_inner=False))[1]


def program_of(call: Call) -> ClosedJaxpr:
    """It changes no module. An array may be a `jax.ShapeDtypeStruct`."""
    nnx, modules, with_modules = _nnx_objects(call.unbound())
    pure = with_modules(nnx.to_tree(modules) if nnx else modules)
    described, with_arrays = take_out(pure, _is_only_described)

    def outputs(arrays: Sequence[jax.Array]) -> list[object]:
        given = with_arrays(arrays)
        states, with_states = take_out(given, lambda n: bool(nnx and isinstance(n, nnx.NodeStates)))
        copies = nnx.from_tree(states) if nnx else states
        return take_out((with_states(copies).run(), copies), _is_traced)[0]

    return jax.make_jaxpr(outputs)(described)


def _is_traced(node: object) -> bool:
    return isinstance(node, jax.core.Tracer)


def _is_only_described(node: object) -> bool:
    """NumPy would run its part of the model at once, which under `jit` it does not get to do."""
    is_numpy = isinstance(node, np.ndarray) and jnp.issubdtype(node.dtype, jnp.floating)
    return is_numpy or isinstance(node, jax.ShapeDtypeStruct)


def _nnx_objects(tree: _Result) -> tuple[ModuleType | None, list[object], Rebuild[_Result]]:
    """nnx, if anyone has imported it, and `take_out` for its modules and variables."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return None, [], lambda _: tree
    return nnx, *take_out(tree, lambda node: isinstance(node, nnx.Pytree | nnx.Variable))


def _arrays_by_path(nnx: ModuleType, modules: object) -> dict[object, list[object]]:
    return {path: jax.tree.leaves(each) for path, each in nnx.to_flat_state(nnx.state(modules))}


def _as_array(value: object) -> object:
    """A program gives its constants as Python or NumPy values, where the function gave arrays."""
    is_constant = not isinstance(value, jax.Array) and np.asarray(value).dtype != jax.dtypes.float0
    return jnp.asarray(value) if is_constant else value


def _evaluated(function: Callable[[], _Result], run: Run) -> _Result:
    # Keras hangs a padding mask on an array, where its losses and metrics look for it.
    masking = sys.modules.get("keras.src.backend.common.masking")
    rebuilds: list[tuple[Rebuild[_Result], Rebuild[tuple[list[object], list[object]]]]] = []

    def outputs() -> list[object]:
        arrays, with_arrays = take_out(function(), _is_traced)
        masks = [masking.get_keras_mask(array) if masking else None for array in arrays]
        both, with_both = take_out((arrays, masks), _is_traced)
        rebuilds.append((with_arrays, with_both))
        return both

    values = run(jax.make_jaxpr(outputs)())
    ((with_arrays, with_both),) = rebuilds
    arrays, masks = with_both(map(_as_array, values))
    for array, mask in zip(arrays, masks, strict=True):
        if masking and mask is not None:
            masking.set_keras_mask(array, mask)
    return with_arrays(arrays)
