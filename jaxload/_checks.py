"""Checks on arguments that every stage makes."""

import importlib
import inspect
import operator
from types import ModuleType
from typing import Any

import jax

config: Any = jax.config  # its options are made at run time, where type checkers cannot see them


# JAX means to move these, so they are named here alone.
Tracer, outside_any_trace = jax.core.Tracer, jax.core.eval_context

_PARAMETERS = {
    "transform": ("key", "example"),
    "host_transform": ("rng", "example"),
    "batch_transform": ("key", "item", "step"),
}


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def tracing(*trees: Any) -> bool:
    """Whether any of `trees` is traced, or this runs inside `jit`, which traces even work on constants."""
    return is_traced(trees) or isinstance(_probe(), Tracer)


@jax.jit
def _probe() -> int:
    return 0


def checked_int(name: str, value: Any, least: int = 0) -> int:
    """`value` as a Python int of at least `least`."""
    if type(value) is int and least <= value < 2**63:
        return value
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
    if not least <= number < 2**63:
        raise ValueError(f"{name} must be at least {least} and below 2**63, not {number}.")
    return number


def checked_int_or_traced(name: str, value: Any) -> Any:
    if not isinstance(value, Tracer):
        return checked_int(name, value)
    if value.shape or value.dtype.kind not in "iu":
        raise TypeError(f"{name} must be an integer scalar, not {value.aval}.")
    return value


def checked_function(name: str, fn: Any) -> Any:
    if fn is not None and not callable(fn):
        raise TypeError(f"{name} must be a function, not {fn!r:.80}.")
    return fn


def checked_transform(name: str, fn: Any) -> Any:
    """Other loaders' transforms take only the example."""
    if inspect.isfunction(checked_function(name, fn)):
        try:
            inspect.signature(fn, follow_wrapped=False).bind(*_PARAMETERS[name])
        except TypeError as error:
            raise TypeError(
                f"{name} is called as {name}({', '.join(_PARAMETERS[name])}), which {fn.__name__} cannot take "
                f"({error}). Give it those parameters."
            ) from None
    return fn


def optional(module: str, extra: str) -> ModuleType:
    """Import a format's library, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"This needs {module}. Install jaxload with its extra: jaxload[{extra}].") from error


def on_first_use(module: str, extra: str) -> Any:
    """Stands for a module that is imported when one of its names is first wanted."""

    class Module:
        def __getattr__(self, name: str) -> Any:
            if name.startswith("__"):  # tools such as doctest look for these in everything
                raise AttributeError(name)
            return vars(self).setdefault(name, getattr(optional(module, extra), name))

    return Module()
