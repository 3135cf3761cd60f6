"""Users' JAX code, traced at each call, and compiled only when what it computes changes."""

import hashlib
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree
from jaxload._checks import Tracer, config, on_first_use
from jaxload._order.keys import is_key

core = on_first_use("jax.extend.core", "")

# New objects at each trace, which only derivatives would use.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}

_inner_keys: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()  # JAX reuses these between traces


class Program:
    """What a function computes, apart from the arrays that it closes over. Equal programs compute the same."""

    def __init__(self, closed: Any, result: Tree) -> None:
        self._closed = core.ClosedJaxpr(closed.jaxpr, [None] * len(closed.consts))  # so that no array is kept alive
        self.result, self._structure = result, jax.tree.structure(result)
        self._key = _jaxpr_key(closed.jaxpr), self._structure, config.jax_threefry_partitionable
        self._hash = hash(self._key)
        self.on_a_mesh = any(not variable.aval.sharding.mesh.empty for variable in closed.jaxpr.constvars)

    def __call__(self, constants: list[Any], *arguments: Tree) -> Tree:
        run = core.jaxpr_as_fun(core.ClosedJaxpr(self._closed.jaxpr, constants))
        return self._structure.unflatten(run(*jax.tree.leaves(arguments)))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key


def trace(fn: Callable[..., Tree], *arguments: Tree) -> tuple[Program, list[Any]]:
    """`fn` as it is now, for arguments like these: its program, and the arrays that it closes over."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # so that it can run on any devices
        # JAX remembers a trace by its function, so this makes a new one each time.
        closed, result = jax.make_jaxpr(lambda *given: fn(*given), return_shape=True)(*arguments)
    return Program(closed, result), list(closed.consts)


def _jaxpr_key(jaxpr: Any) -> Any:
    numbers: dict[Any, int] = {}

    def names(variables: Any) -> tuple[Any, ...]:
        return tuple(
            (
                _value_key(each.val) if isinstance(each, core.Literal) else numbers.setdefault(each, len(numbers)),
                each.aval,
            )
            for each in variables
        )

    def settings(equation: Any) -> tuple[Any, ...]:
        return tuple((name, _value_key(value)) for name, value in equation.params.items() if name not in _RULES)

    inputs = names([*jaxpr.constvars, *jaxpr.invars])
    steps = tuple((each.primitive, names(each.invars), settings(each), names(each.outvars)) for each in jaxpr.eqns)
    return inputs, steps, names(jaxpr.outvars)


def _value_key(value: Any) -> Any:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        if value not in _inner_keys:
            _inner_keys[value] = _jaxpr_key(getattr(value, "jaxpr", value)), _value_key(getattr(value, "consts", ()))
        return _inner_keys[value]
    if type(value) in (tuple, list):
        return tuple(map(_value_key, value))
    if isinstance(value, float | complex) or (hasattr(value, "__array__") and not isinstance(value, type)):
        if isinstance(value, jax.Array) and (isinstance(value, Tracer) or not value.is_fully_addressable):
            return object()
        array = np.asarray(jax.random.key_data(value) if isinstance(value, jax.Array) and is_key(value) else value)
        return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
    try:
        hash(value)
    except TypeError:
        return object()  # equal to nothing, so it compiles again
    return value
