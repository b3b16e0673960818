"""Lets JAX look inside anygemm's containers, so that they may be arguments and results of `jit`, `vmap` and `grad`."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import jax

from anygemm import Pair
from anygemm.epilogue import per_group


def _register(container: type[Any]) -> None:
    names = [field.name for field in fields(container)]

    def flatten(value: object) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(value, name)) for name in names], None

    def unflatten(_: None, children: Iterable[Any]) -> Any:
        # JAX also fills a tree with axes, shardings and None, which the constructor's checks would refuse.
        value = object.__new__(container)
        vars(value).update(zip(names, children, strict=True))
        return value

    jax.tree_util.register_pytree_with_keys(container, flatten, unflatten)


_register(Pair)
_register(per_group)
