"""How a problem is to be computed."""

import json
import numbers
from dataclasses import asdict, dataclass, fields
from typing import Any

from .errors import ConfigError

FORMAT = 1
"""The version of `Config.to_json`."""

_LENGTHS = {"tile": 3, "block": 2, "cluster": 2, "loaders": 2, "repack": 2}
_NAMES = ("mainloop", "atom", "loaders", "schedule", "store", "accumulation")
_FLAGS = ("repack", "swap")


@dataclass(frozen=True, kw_only=True, repr=False)
class Config:
    """A choice of kernel. The builder fills in every field that is left as None, if it applies.

    Pairs are (rows, columns) or (A, B), as the kernel sees them: after `swap`, if that is set.
    """

    mainloop: str | None = None
    """"universal", "sm80" or "sm90"."""
    atom: str | None = None
    """What multiplies: "vector", "dot" or "scalar" in `universal`, "mma" or "tf32x3" in `sm80`, "wgmma" in `sm90`."""
    tile: tuple[int, int, int] | None = None
    """The rows and columns of the result that a work-group takes at a time, and the depth of one slab of K."""
    block: tuple[int, int] | None = None
    """The part of a tile in the registers of one work-item (`universal`), warp (`sm80`) or warp group (`sm90`)."""
    stages: int | None = None
    """How many slabs are on their way at once."""
    split_k: int | None = None
    """Into how many parts, at most, K is cut. Their sums are added in a fixed order by a second pass."""
    cluster: tuple[int, int] | None = None
    """Neighbouring tiles that run together and share their loads."""
    schedule: str | None = None
    """"tiled", or in `sm90` "cooperative" or "pingpong"."""
    loaders: tuple[str, str] | None = None
    """"pack" or "in_place" on a CPU; "registers", "realign", "cp_async" or "tma" on a GPU."""
    store: str | None = None
    """"direct", or in `sm90` "staged" or "tma"."""
    repack: tuple[bool, bool] | None = None
    """Whether an operand is first copied to an aligned layout."""
    swap: bool | None = None
    """Whether the transposed product is computed, as B.T @ A.T."""
    producers: int | None = None
    """In `sm90` only: how many warp groups load. Two take slabs in turn."""
    accumulation: str | None = None
    """With `accumulate=True` only: "atomic", or "ordered" through a workspace and a second pass."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                object.__setattr__(self, name, _checked(name, value))

    def completed(self, **choices: Any) -> "Config":
        """A copy with these fields set. The builder makes hundreds, so this skips the checks."""
        config = object.__new__(Config)
        vars(config).update(vars(self), **choices)
        return config

    def fixed(self, where: str, **values: Any) -> "Config":
        """A copy with these fields set, unless they were asked to be something else."""
        for name, value in values.items():
            if (asked := getattr(self, name)) not in (None, value):
                rule = "has no meaning" if value is None else f"can only be {value!r}"
                raise ConfigError(f"the config has {name}={asked!r}, but {where} {name} {rule}; leave it out")
        return self.completed(**values)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def to_json(self) -> str:
        return json.dumps(
            {"format": FORMAT} | {name: value for name, value in asdict(self).items() if value is not None}
        )

    @staticmethod
    def from_json(text: str) -> "Config":
        try:
            stored = json.loads(text)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"a stored config must be JSON text: {error}") from None
        if not isinstance(stored, dict):
            raise ConfigError(f"a stored config must be a JSON object, not {text!r}")
        if (version := stored.pop("format", FORMAT)) != FORMAT:
            raise ConfigError(f"the stored config has format {version!r}, but this anygemm reads {FORMAT}; upgrade it")
        known = [field.name for field in fields(Config)]
        if unknown := stored.keys() - known:
            raise ConfigError(f"a config has no field {min(unknown)!r}; it has {', '.join(known)}")
        return Config(**stored)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self.given().items())})"


def _checked(name: str, value: object) -> object:
    def one(item: object) -> object:
        if name in _NAMES:
            return item if isinstance(item, str) else None
        if name in _FLAGS:
            return item if isinstance(item, bool) else None
        return (
            int(item)
            if isinstance(item, numbers.Integral) and not isinstance(item, bool) and 0 < int(item) < 2**31
            else None
        )

    noun = "name" if name in _NAMES else "bool" if name in _FLAGS else "positive integer"
    if name not in _LENGTHS:
        if (checked := one(value)) is None:
            raise ConfigError(f"a config's {name} must be a {noun}, not {value!r}")
        return checked
    items = tuple(map(one, value)) if isinstance(value, tuple | list) else ()
    if len(items) != _LENGTHS[name] or None in items:
        raise ConfigError(f"a config's {name} must be {_LENGTHS[name]} {noun}s, not {value!r}")
    return items
