"""Traces a call whatever its arguments and results are, and puts those results together again.

The traced function is a closure over the arguments, so Python values reach `fn` as they are, and
arrays become the program's constants. Only the arrays that it computes leave through the program.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jax_deepnorm import _compat
from jax_deepnorm._fuse import bodies, holders
from jax_deepnorm._fuse.trees import Rebuild, is_leaf, needs_a_tracer, take_out

Run = Callable[[ClosedJaxpr], Sequence[object]]  # Evaluates a program that has no arguments.

_Result = TypeVar("_Result")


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


def is_traced(node: object) -> bool:
    return isinstance(node, jax.core.Tracer)


def evaluated(function: Callable[[], _Result], call: Call, run: Run) -> _Result:
    """The result of `function`, which makes that call, with its program evaluated by `run`.

    Arrays that it has stored in the call's arguments get their values too, even if it raises.
    """
    rebuilds: list[Rebuild[object]] = []
    errors: list[Exception] = []

    def outputs() -> list[object]:
        result = None
        try:
            result = function()
        except Exception as error:
            errors.append(error)
        is_computed = _compat.is_of_the_current_trace()
        given, places = holders.reach(call, is_computed)
        errors.extend(_refusals(result, given, is_computed))
        if errors and not places:
            raise errors[0]
        arrays, rebuild = _detached(result, given, places)
        rebuilds.append(rebuild)
        return arrays

    program = jax.make_jaxpr(outputs)()
    values = bodies.evaluate(program) if errors else run(program)
    result = rebuilds[0](map(_as_array, values))
    if errors:
        raise errors[0]
    return cast(_Result, result)


def _refusals(
    result: object, given: Container[int], is_computed: Callable[[object], bool]
) -> Iterable[TypeError]:
    for leaf in take_out(result, lambda node: id(node) in given or is_leaf(node))[0]:
        if holders.reach(leaf, is_computed, known=given).places:
            yield TypeError(
                f"a fused function must return its arrays in pytrees, as under jax.jit, and "
                f"{type(leaf).__name__} is not one. Return a tuple or a dict, or register that "
                "class, for example with jax.tree_util.register_dataclass."
            )


def _detached(
    result: object, given: Container[int], places: Sequence[holders.Place]
) -> tuple[list[object], Rebuild[object]]:
    """Takes the tracers out of the result and the places, and gives a way to put values back.

    An argument that is returned stays the same object, as it does without `fuse`.
    """
    tree = result, [place.value for place in places]
    nodes, with_nodes = take_out(tree, lambda node: is_traced(node) or id(node) in given)
    kept = [None if is_traced(node) else node for node in nodes]
    tracers, with_tracers = _beside_their_masks(list(filter(is_traced, nodes)))
    assignments = [place.assign for place in places]
    for assign in assignments:
        assign(None)  # No tracer may outlive its trace.

    def rebuild(values: Iterable[object]) -> object:
        arrays = iter(with_tracers(values))
        found, stored = with_nodes(next(arrays) if node is None else node for node in kept)
        for assign, value in zip(assignments, stored, strict=True):
            assign(value)
        return found

    return tracers, rebuild


def _beside_their_masks(arrays: list[object]) -> tuple[list[object], Rebuild[list[object]]]:
    """Keras hangs a padding mask on an array, where its losses and metrics look for it."""
    if (masking := sys.modules.get("keras.src.backend.common.masking")) is None:
        return arrays, list
    both, with_both = take_out((arrays, list(map(masking.get_keras_mask, arrays))), is_traced)

    def rebuild(values: Iterable[object]) -> list[object]:
        found, masks = with_both(values)
        for array, mask in zip(found, masks, strict=True):
            if mask is not None:
                masking.set_keras_mask(array, mask)
        return found

    return both, rebuild


def _as_array(value: object) -> object:
    """A program gives its constants as Python or NumPy values, where the function gave arrays."""
    is_constant = not isinstance(value, jax.Array) and np.asarray(value).dtype != jax.dtypes.float0
    return jnp.asarray(value) if is_constant else value


def program_of(function: Callable[[Call], object], call: Call) -> ClosedJaxpr:
    """The program of `function(call)`. Any of the call's arrays may be a `ShapeDtypeStruct`.

    The arguments keep none of the arrays that it stores in them.
    """
    described, with_arrays = take_out(call, _is_only_described)

    def outputs(arrays: Sequence[jax.Array]) -> list[object]:
        given, is_computed = with_arrays(arrays), _compat.is_of_the_current_trace()
        with holders.kept_free_of(is_computed, call):
            result = function(given)
            stored = [place.value for place in holders.reach(given, is_computed).places]
            return take_out((result, stored), is_traced)[0]

    return jax.make_jaxpr(outputs)(described)


def _is_only_described(node: object) -> bool:
    """NumPy would run its part of the model at once, which under `jit` it does not get to do."""
    is_numpy = isinstance(node, np.ndarray) and jnp.issubdtype(node.dtype, jnp.floating)
    return is_numpy or needs_a_tracer(node) or isinstance(node, jax.ShapeDtypeStruct)
