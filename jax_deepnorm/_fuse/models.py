"""What `fuse` returns for a model that holds its own parameters, which must stay trainable."""

import functools
import types
from collections.abc import Callable, Hashable, Iterable
from typing import cast

import jax

from jax_deepnorm._fuse.fuser import Fuser
from jax_deepnorm._fuse.report import Report
from jax_deepnorm._fuse.tracing import Call
from jax_deepnorm._fuse.trees import is_leaf

Model = Callable[..., object]


@jax.tree_util.register_pytree_with_keys_class
class FusedPytree:
    """It has the model's leaves under the same paths, and the model's attributes."""

    __slots__ = ("__weakref__", "__wrapped__", "_fuser")  # So that setting any other raises.

    def __init__(self, model: Model, fuser: Fuser) -> None:
        self.__wrapped__, self._fuser = model, fuser

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._fuser.run(Call(self.__wrapped__, args, kwargs))

    def report(self, /, *args: object, **kwargs: object) -> Report:
        return self._fuser.report(Call(self.__wrapped__, args, kwargs))

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)

    def __get__(self, instance: object, owner: type | None = None) -> "FusedPytree":
        """For `@fuse` on a method that another decorator, such as `filter_jit`, made a pytree."""
        if instance is None:
            return self
        return FusedPytree(jax.tree_util.Partial(_call, self.__wrapped__, instance), self._fuser)

    def __reduce__(self) -> tuple[object, ...]:
        return FusedPytree, (self.__wrapped__, self._fuser)

    def __repr__(self) -> str:
        return f"fuse({self.__wrapped__!r})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, object]], Hashable]:
        model = self.__wrapped__
        children, structure = jax.tree.flatten_with_path(model, lambda node: node is not model)
        return [(key, child) for (key,), child in children], (structure, self._fuser)

    @classmethod
    def tree_unflatten(
        cls, static: tuple[jax.tree_util.PyTreeDef, Fuser], children: Iterable[object]
    ) -> "FusedPytree":
        structure, fuser = static
        return cls(jax.tree.unflatten(structure, children), fuser)


def _call(function: Model, /, *args: object, **kwargs: object) -> object:
    return function(*args, **kwargs)


def fused_nnx(module: Model, fuser: Fuser) -> Model:
    """A second view of the very same attributes, whose class has a fused `__call__`.

    nnx's transforms, optimizers and checkpoints then find what they find in the module itself.
    """
    base: type = type(module)
    return _view(module, _fused_class(base, fuser, is_pytree=not is_leaf(module)))


def _view(module: Model, kind: type) -> Model:
    view: object = object.__new__(kind)
    object.__setattr__(view, "__dict__", vars(module))
    return cast(Model, view)


@functools.cache
def _fused_class(base: type[Model], fuser: Fuser, is_pytree: bool) -> type:
    def call(self: Model, /, *args: object, **kwargs: object) -> object:
        return fuser.run(Call(base.__call__, (self, *args), kwargs))

    def report(self: Model, /, *args: object, **kwargs: object) -> Report:
        return fuser.report(Call(base.__call__, (self, *args), kwargs))

    def reduce(self: Model) -> tuple[object, ...]:  # pickle could not find this class by its name.
        return fused_nnx, (_view(self, base), fuser)

    members: dict[str, object] = {"__module__": __name__, "__reduce__": reduce}
    members["__call__"] = functools.wraps(base.__call__)(call)
    if not hasattr(base, "report"):
        members["report"] = report
    keywords = {"pytree": is_pytree}
    return types.new_class(base.__name__, (base,), keywords, lambda body: body.update(members))
