"""Records what the installed anygemm promises, for `tests/release` to hold later versions to.

python tools/pin_release.py tests/release/COMMIT

Run it once for each release, with that release installed. It needs PyTorch, Dask and a CPU device.
"""

import importlib
import inspect
import json
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import anygemm as ag
from anygemm import epilogue as ep

PUBLIC_MODULES = ("anygemm", "anygemm.epilogue", "anygemm.torch", "anygemm.dask", "anygemm.plugin")


def parameters_of(function: Callable[..., Any]) -> list[str]:
    """The name, kind and default of each parameter. A default that is not plain data counts only as present."""
    described = []
    for each in inspect.signature(function).parameters.values():
        default = repr(each.default) if isinstance(each.default, int | float | str | None) else "given"
        described.append(f"{each.name} {each.kind.name}" + ("" if each.default is each.empty else f" = {default}"))
    return described


def public_names() -> dict[str, list[str] | None]:
    """Each public name, and each public member of a class, with its parameters if it has any."""
    found = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            found[path] = parameters_of(value) if inspect.isfunction(value) else None
            if not inspect.isclass(value) or issubclass(value, BaseException):
                continue
            for member, attribute in inspect.getmembers(value):
                is_method = inspect.isfunction(attribute)
                if not member.startswith("_") or (is_method and member in ("__init__", "__call__")):
                    found[f"{path}.{member}"] = parameters_of(attribute) if is_method else None
    return found


def small(*shape: int) -> Any:
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def marked(acc: Any, scale: Any) -> Any:
    return ep.regions(acc * scale + 0.5, [2], ["relu", None]) + ep.row, ep.cast(acc, "f16")


def calls() -> dict[str, Any]:
    """For each case: the operation, its operands, the arrays that each call passes, and the other keywords."""
    a, b, rows = small(5, 4), small(3, 4).T, np.array([4, 0, 1, 3, 2])
    stack, lists = (a, small(2, 4, 3)), ([a, small(2, 6)], [b, small(6, 3)])
    fused = {"alpha": 2, "beta": -1, "epilogue": marked, "out_dtype": (np.float64, None)}
    scattered = {"offsets": np.array([1, 4]), "gather": rows, "scatter": (rows, rows[1:3]), "out": small(5, 3)}
    return {
        "gemm": (ag.gemm, (a, b), {}, {}),
        "gemm_fused": (ag.gemm, (a, b), {"c": small(5, 3), "bias": small(3), "epilogue_inputs": {"scale": 2.0}}, fused),
        "gemm_unread_c": (ag.gemm, (a, b), {"c": small(5, 3)}, {"beta": 0, "config": ag.Config(split_k=1)}),
        "stacked": (ag.grouped_gemm, (a, small(2, 4, 2)), scattered, {"accumulate": True, "deterministic": True}),
        "per_group": (
            ag.grouped_gemm,
            stack,
            {"offsets": np.array([1, 5]), "epilogue_inputs": {"scale": ep.per_group(small(2))}},
            {"epilogue": marked},
        ),
        "lists": (ag.grouped_gemm, lists, {"bias": small(3)}, {"epilogue": "relu"}),
        "lists_scattered": (
            ag.grouped_gemm,
            lists,
            {"scatter": [(rows, rows[1:4]), (rows[:2], rows[2:])], "out": small(5, 4)},
            {"accumulate": True},
        ),
        "conv": (ag.conv, (small(1, 6, 4), small(6, 2, 2)), {}, {"padding": [(1, 0)], "stride": 2, "groups": 2}),
        "convolve2d": (ag.convolve2d, (a, small(1, 2)), {}, {"mode": "same"}),
        "nearest": (ag.nearest, (a, small(3, 4)), {}, {"metric": "sqeuclidean", "precision": "tf32x3"}),
    }


def pin_plans(folder: Path) -> None:
    """Each plan is stored beside a call of it, so a test needs nothing but the files."""
    for name, (operation, operands, arrays, options) in calls().items():
        plan = ag.plan(operation, *operands, **arrays, **options, device="cpu")
        for_hopper = ag.Plan(operation, operands, arrays | options, "sm90")
        stored = {"plan": plan, "for_hopper": for_hopper, "hopper_config": for_hopper.config.to_json()}
        call = pickle.dumps((operands, arrays))  # before the call, which may write to `out`
        (folder / f"{name}.pickle").write_bytes(
            pickle.dumps(stored | {"call": call, "result": plan(*operands, **arrays)})
        )


def pin_tuning_store(folder: Path) -> None:
    """The keys are those of this machine's CPU, renamed to a target that any machine can plan for."""
    file = folder / "tuning.json"
    file.unlink(missing_ok=True)
    os.environ["ANYGEMM_TUNING_FILE"] = str(file)
    for operation, operands, arrays, options in calls().values():
        ag.plan(operation, *operands, **arrays, **options, device="cpu").tune(1, progress=False)
    store = json.loads(file.read_text())
    (problems,) = store["devices"].values()
    for entry in problems.values():
        entry["config"] = {"mainloop": "universal", "tile": [24, 48, 32]}
    store["devices"] = {"sycl: avx2, cpu256, 8 units": problems}
    file.write_text(json.dumps(store, indent=1) + "\n")
    (folder / "tuning.json.lock").unlink()


def pin(folder: Path) -> None:
    (folder / "plans").mkdir(parents=True, exist_ok=True)
    lines = (f" {json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in public_names().items())
    (folder / "public_names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    square = ag.TensorSpec((4096, 4096), "bf16")
    config = ag.Plan(ag.gemm, (square, square), {}, "sm90").config
    (folder / "config.json").write_text(config.to_json() + "\n")
    (folder / "values.pickle").write_bytes(pickle.dumps((config, square, ag.Target("acme", f64=False))))
    pin_plans(folder / "plans")
    pin_tuning_store(folder)


if __name__ == "__main__":
    pin(Path(sys.argv[1]))
