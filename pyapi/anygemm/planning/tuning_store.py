"""The configs that `tune` found, in one JSON file that can be read, edited and copied between machines.

    {"format": 1, "devices": {device: {problem: {"config": {...}, "seconds": ...}}}}

The text of both keys is part of the format.
"""

import fcntl
import json
import os
import warnings
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from anygemm.compilation import disk_cache
from anygemm_builder.epilogue.expression import TRANSCENDENTAL
from anygemm_builder.model.config import Config
from anygemm_builder.model.errors import ConfigError
from anygemm_builder.model.target import Target
from anygemm_builder.problem.matrix import Matrix
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Problem

FORMAT = 1


class TuningStoreWarning(UserWarning):
    """Warns that the file of tuned configs could not be read or written. Calls go on without it."""


def path() -> Path:
    return _path(*map(os.environ.get, ("ANYGEMM_TUNING_FILE", "ANYGEMM_CACHE_DIR", "XDG_CACHE_HOME", "HOME")))


@lru_cache(maxsize=1)
def _path(chosen: str | None, *others: str | None) -> Path:
    """Every new size asks for the path, so it is worked out again only when one of these variables changes."""
    return disk_cache.configured(chosen) if chosen else disk_cache.directory() / "tuning.json"


def _device_key(target: Target) -> str:
    return f"{target.backend}: {target.name}, {target.architecture}, {target.compute_units} units"


def _problem_key(problem: Problem, request: Config | None) -> str:
    def layout(array: Operand | Matrix) -> str:
        lines = array if isinstance(array, Operand) else Operand(array)
        if lines.codes:
            return f"{lines.codes.storage.encoding} as {lines.dtype} {'rows' if lines.row_major else 'columns'}"
        aligned = lines.access_along(lines.row_major) * lines.dtype.size
        return f"{lines.dtype} {'rows' if lines.row_major else 'columns'}/{aligned}"

    traits = {
        "batch-invariant": problem.batch_invariant,
        "symmetric": problem.symmetric,
        "packed": problem.constant_side is not None,
    }
    parts = [
        f"{problem.kind} " + "x".join(map(str, (*problem.batch, problem.m, problem.n, problem.k))),
        f"a {layout(problem.a)}",
        f"b {layout(problem.b.matrix.transposed())}",
        *(f"out {layout(each)}" for each in problem.keyed_outputs),
        *(f"in {layout(each)}" for each in problem.inputs if isinstance(each, Matrix)),
        *sorted({node.op for node in problem.epilogue.nodes} & TRANSCENDENTAL),
        problem.precision,
        *(name for name, applies in traits.items() if applies),
        *(f"{name}={value}" for name, value in (request or Config()).given().items()),
    ]
    return ", ".join(parts)


def _read(file: Path) -> dict[str, Any]:
    """The store's JSON document, with its entries unchecked. Raises `ValueError` if it cannot be used at all."""
    try:
        document = json.loads(file.read_bytes())
        version = document["format"]
        if version != FORMAT and not isinstance(version, int):
            raise TypeError(f"its format must be an integer, not {version!r}")
        if version == FORMAT and not all(isinstance(problems, dict) for problems in document["devices"].values()):
            raise TypeError("each device needs an object of problems")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it is damaged ({type(error).__name__}: {error}); mend or remove it") from None
    if version != FORMAT:
        raise ValueError(f"it has format {version!r}, but this anygemm reads format {FORMAT}; upgrade anygemm")
    return dict(document)


@lru_cache(maxsize=1)
def _devices(file: Path, revision: tuple[int, int, int]) -> Any:
    try:
        return _read(file)["devices"]
    except (OSError, ValueError) as error:
        warnings.warn(f"the tuning store {file} is not used: {error}", TuningStoreWarning, stacklevel=2)
        return {}


def _entries(target: Target) -> Any:
    try:
        status = os.stat(file := path())
    except OSError:
        return {}
    return _devices(file, (status.st_ino, status.st_mtime_ns, status.st_size)).get(_device_key(target), {})


def mentions(target: Target, m: int) -> bool:
    """Whether the store has any single product with this M."""
    start = f"gemm 1x{m}x"
    return any(key.startswith(start) for key in _entries(target))


def look_up(target: Target, problem: Problem, request: Config | None) -> Config | None:
    """The stored config for a problem. An entry that is malformed, or has an unknown field, counts as missing."""
    if not (entries := _entries(target)):
        return None
    # What was tuned for any two matrices of this size also serves a matrix and its transpose.
    keys = (_problem_key(each, request) for each in (problem, replace(problem, symmetric=False)))
    entry: Any = next((entries[key] for key in keys if key in entries), None)
    try:
        return Config.from_json(json.dumps(entry["config"]))
    except (KeyError, TypeError, ConfigError):
        return None


def save(target: Target, problem: Problem, request: Config | None, config: Config, seconds: float) -> None:
    file = path()
    try:
        file = file.resolve()
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with file.with_name(file.name + ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # or two processes that tune at once would lose one's entry
            empty: dict[str, Any] = {"format": FORMAT, "devices": {}}
            document = _read(file) if file.exists() else empty
            entry = {"config": config.given(), "seconds": seconds}
            document["devices"].setdefault(_device_key(target), {})[_problem_key(problem, request)] = entry
            disk_cache.replace_file(file, json.dumps(document, indent=1).encode())
    except (OSError, ValueError) as error:
        warnings.warn(
            f"the result was not saved, and {file} is left as it is: {error}", TuningStoreWarning, stacklevel=2
        )
