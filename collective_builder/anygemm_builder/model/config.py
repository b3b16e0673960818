"""`Config`: how a problem is to be computed."""

import json
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from .errors import ConfigError

FORMAT = 1
"""The version of a config's JSON text, and of its pickled state."""

_LENGTHS = {"tile": 3, "block": 2, "cluster": 2, "loaders": 2, "repack": 2}
_NAMES = ("mainloop", "atom", "loaders", "schedule", "store", "accumulation")
_FLAGS = ("repack", "swap")


class Extra(dict[str, int | str]):
    """The fields that a plug-in's mainloop adds to a config. It is never changed, so it can be hashed."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


@dataclass(frozen=True, kw_only=True, repr=False)
class Config:
    """A choice of kernel, to pass as `config=`. The builder fills in every field that is left as None.

    Pairs are (rows, columns) or (A, B), as the kernel sees them: after `swap`, if that is set.

    Args:
        mainloop: The family of kernels, such as "universal", "sm80" or "sm90".
        atom: The name of one of the mainloop's atoms, such as "vector" in `universal` or "wgmma" in `sm90`.
        tile: The rows and columns of the result that a work-group takes at a time, and the depth of one slab of K.
        block: The part of a tile in the registers of one work-item, or of the lanes that issue a matrix instruction.
        stages: How many slabs are on their way at once.
        split_k: Into how many slices, at most, K is cut. A second pass adds their sums in a fixed order.
        cluster: How many neighbouring tiles, down and across, run together and share their loads.
        schedule: "tiled", or in `sm90` "cooperative", "pingpong" or "stream_k". In `sm90` and on a CPU, "triangle"
            computes only half of a matrix times its own transpose.
        loaders: How each operand reaches its stage. "pack", "in_place", "panels" or "codes" on a CPU; "registers",
            "realign", "cp_async", "tma" or "codes" on a GPU.
        store: How results are written: "direct", or in `sm90` "staged" or "tma".
        repack: Whether each operand is first copied to an aligned layout.
        swap: Whether the transposed product is computed, as B.T @ A.T.
        producers: In `sm90` only: how many warp groups load. Two take slabs in turn.
        accumulation: With `accumulate=True` only: "atomic", or "ordered" through a workspace and a second pass.
        extra: Values for the fields that a plug-in's mainloop declares in `Mainloop.extra_fields`.

    Example:
        >>> config = ag.Config(mainloop="sm90", tile=(128, 128, 64))
        >>> spec = ag.TensorSpec((4096, 4096), "bf16")
        >>> ag.Plan(ag.gemm, (spec, spec), {"config": config}, "sm90").config.atom
        'wgmma'
        >>> ag.Config.from_json(config.to_json()) == config
        True
        >>> config.completed(stages=4).fixed("in this example", split_k=1).given()
        {'mainloop': 'sm90', 'tile': (128, 128, 64), 'stages': 4, 'split_k': 1}
    """

    __module__ = "anygemm"  # so that a pickle holds the public name

    mainloop: str | None = None
    atom: str | None = None
    tile: tuple[int, int, int] | None = None
    block: tuple[int, int] | None = None
    stages: int | None = None
    split_k: int | None = None
    cluster: tuple[int, int] | None = None
    schedule: str | None = None
    loaders: tuple[str, str] | None = None
    store: str | None = None
    repack: tuple[bool, bool] | None = None
    swap: bool | None = None
    producers: int | None = None
    accumulation: str | None = None
    extra: Mapping[str, int | str] = Extra()

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None or name == "extra":
                object.__setattr__(self, name, _checked(name, value))

    def completed(self, **choices: Any) -> "Config":
        """A copy with the fields in `choices` set. The builder makes hundreds of configs, so this skips the checks."""
        config = object.__new__(Config)
        vars(config).update(vars(self), **choices)
        return config

    def fixed(self, where: str, **values: Any) -> "Config":
        """A copy with the fields in `values` set. Raises `ConfigError` if one of them already has another value.

        `where` is a phrase for that error which says why there is no choice, such as "with a Pair".
        """
        for name, value in values.items():
            if (asked := getattr(self, name)) not in (None, value):
                rule = "has no meaning" if value is None else f"can only be {value!r}"
                raise ConfigError(f"the config has {name}={asked!r}, but {where} {name} {rule}; leave it out")
        return self.completed(**values)

    def given(self) -> dict[str, Any]:
        """The fields that have a value, by name."""
        given = {name: value for name, value in vars(self).items() if value is not None and name != "extra"}
        return given | {"extra": dict(self.extra)} if self.extra else given

    def to_json(self) -> str:
        """The fields that have a value, as JSON text that `from_json` reads."""
        return json.dumps(self.__getstate__())

    @staticmethod
    def from_json(text: str) -> "Config":
        """The config that `to_json` wrote as `text`. Raises `ConfigError` if the text holds none."""
        try:
            stored = json.loads(text, parse_float=_whole_if_possible)
        except (TypeError, ValueError, RecursionError) as error:
            raise ConfigError(f"a stored config must be JSON text: {error}") from None
        if not isinstance(stored, dict):
            raise ConfigError(f"a stored config must be a JSON object, not {text!r}")
        return _from_stored(stored)

    def __getstate__(self) -> dict[str, Any]:
        return {"format": FORMAT} | self.given()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(_from_stored(state)))

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self.given().items())})"


def _whole_if_possible(text: str) -> float:
    """JSON has one kind of number, and some tools write 128 as 128.0."""
    return int(number) if (number := float(text)).is_integer() else number


def _from_stored(stored: dict[str, Any]) -> Config:
    if not isinstance(version := stored.get("format", FORMAT), int):
        raise ConfigError(f"a stored config's format must be an integer, such as {FORMAT}, not {version!r}")
    if version != FORMAT:
        raise ConfigError(f"the stored config has format {version!r}, but this anygemm reads {FORMAT}; upgrade it")
    values = {name: value for name, value in stored.items() if name != "format" and value is not None}
    known = [field.name for field in fields(Config)]
    if unknown := values.keys() - known:
        raise ConfigError(f"a config has no field {min(unknown)!r}; it has {', '.join(known)}")
    return Config(**values)


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and 0 < int(value) < 2**31


def _checked(name: str, value: Any) -> object:
    """A field's value in its plain form: a list becomes a tuple, and a NumPy integer an int."""
    if name == "extra":
        if isinstance(value, Mapping) and all(
            isinstance(k, str) and isinstance(v, int | str) for k, v in value.items()
        ):
            return Extra(sorted(value.items()))
        raise ConfigError(f"a config's extra must be a dict from names to integers or strings, not {value!r}")

    is_sequence = isinstance(value, tuple | list)
    items = value if is_sequence else [value]
    if name in _NAMES:
        noun, valid = "name", all(isinstance(item, str) for item in items)
    elif name in _FLAGS:
        noun, valid = "bool", all(isinstance(item, bool) for item in items)
    else:
        noun, valid = "positive integer", all(map(_is_count, items))
        items = [int(item) for item in items] if valid else items

    if name not in _LENGTHS:
        if is_sequence or not valid:
            raise ConfigError(f"a config's {name} must be a {noun}, not {value!r}")
        return items[0]
    if len(items) != _LENGTHS[name] or not valid:
        raise ConfigError(f"a config's {name} must be {_LENGTHS[name]} {noun}s, not {value!r}")
    return tuple(items)
