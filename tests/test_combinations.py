"""Every cell of docs/combinations.md is true. Nothing is compiled: calls are only planned, or traced."""

import inspect
import itertools
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import anygemm as ag
from anygemm import epilogue as ep

table = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent.parent / "tools/fuzzing/combinations.py")))

SHAPES = {
    "gemm": [(48, 128), (128, 32)],
    "linear": [(48, 128), (32, 128)],
    "grouped_gemm": [(48, 128), (2, 128, 32)],
    "nearest": [(48, 128), (32, 128)],
    "conv": [(1, 8, 8, 32), (16, 3, 3, 32)],
    "convolve2d": [(48, 32), (3, 3)],
}
"""Of each operation's operands."""
EPILOGUES = {
    "Epilogue": lambda value: (value, ep.relu(value)),
    "Row reduction": lambda value: (ep.argmax(value, axis=-1),),
    "Other reduction": lambda value: (ep.max(value, axis=-2), ep.min(value, axis=(-2, -1))),
    "Float sum": lambda value: (ep.sum(value, axis=-1),),
}
KEYWORDS = {"Scatter": "scatter", "Top k": "k", "Batch invariant": "batch_invariant"}
KEYWORDS |= dict.fromkeys(EPILOGUES, "epilogue")


def function_of(row):
    path, _, name = row.partition(",")[0].rpartition(".")
    if path:
        pytest.importorskip(path)
    return getattr(pytest.importorskip(f"anygemm.{path}") if path else ag, name)


def array(row, values):
    """An array of the library that a row's function is for."""
    return pytest.importorskip("torch").from_numpy(values) if row.startswith("torch.") else values


def operand(row, shape, is_quantized, is_packed=False):
    values = np.ones(shape, np.float16)
    if is_quantized:
        scale = np.ones((*shape[:-1], 1), np.float32)
        values = ag.Quantized(values.astype(np.int8), scale, element="int8", block=None, shape=shape)
    if is_packed:
        return ag.pack(values)
    return values if is_quantized else array(row, values)


def arguments(row, features):
    """The operands and keywords of a small call that uses these features."""
    name = function_of(row).__name__
    is_list, (a_shape, b_shape) = row.endswith("lists"), SHAPES[name]

    def listed(argument):
        return [argument, argument] if is_list else argument

    a = operand(row, a_shape, "Quantised a" in features)
    b = operand(row, b_shape[is_list:], "Quantised b" in features, "Packed" in features)
    keywords = {}
    if name == "grouped_gemm" and not is_list:
        keywords["offsets"] = array(row, np.array([20, 48], np.int32))

    def epilogue(*sums):
        value = sums[0] * sums[1] if "Pair" in features else sums[0]
        returned = [each for feature in EPILOGUES if feature in features for each in EPILOGUES[feature](value)]
        return tuple(returned) or value

    if "Pair" in features:
        b = ag.Pair(b, b)
        if name != "nearest":
            keywords["epilogue"] = lambda first, second: epilogue(first, second)
    elif EPILOGUES.keys() & features:
        keywords["epilogue"] = lambda acc: epilogue(acc)
    if "Epilogue" in features and "out_dtype" in inspect.signature(function_of(row)).parameters:
        keywords["out_dtype"] = "f16"
    if "Scatter" in features:
        count = sum(len(EPILOGUES[each](np.ones((1, 1)))) for each in EPILOGUES.keys() & features)
        outs = tuple(listed(array(row, np.zeros((48, 32), np.float16))) for _ in range(count or 1))
        rows = listed(array(row, np.arange(48, dtype=np.int32)))
        keywords |= {"scatter": rows, "accumulate": True, "out": outs if count else outs[0]}
    if "Top k" in features:
        keywords["k"] = 5
    if "Batch invariant" in features:
        keywords["batch_invariant"] = True
    return (listed(a), listed(b)), keywords


def call(row, features):
    operands, keywords = arguments(row, features)
    return function_of(row)(*operands, **keywords)


def plan(row, features, target):
    """Takes a call as far as it goes without a compiler."""
    function, (operands, keywords) = function_of(row), arguments(row, features)
    if row.startswith("torch."):
        with pytest.importorskip("torch._subclasses").FakeTensorMode(allow_non_fake_inputs=True):
            return function(*operands, **keywords)
    if row.startswith("jax."):
        return pytest.importorskip("jax").eval_shape(lambda: function(*operands, **keywords))
    if row.startswith("dask."):
        return function(*operands, **keywords)
    return ag.Plan(function, operands, keywords, target).source


def check(row, features):
    if lacking := table.not_offered(row, features):
        with pytest.raises(ag.Error) as refusal:
            call(row, features)
        assert table.says_so(refusal.value, lacking), f"{features}: {refusal.value}"
        return
    for target in [None] if "." in row else [None, "sm90"]:  # None is this machine's CPU
        assert plan(row, features, target) is not None


@pytest.mark.parametrize("row", table.CELLS)
def test_each_cell(row):
    parameters = inspect.signature(function_of(row)).parameters
    for feature, cell in table.CELLS[row].items():
        has_keyword = feature not in KEYWORDS or KEYWORDS[feature] in parameters
        assert cell in (("yes", "no") if has_keyword else ("",)), feature
        if has_keyword or "." not in row:  # Python itself refuses a keyword that a framework's function lacks
            check(row, [feature])


@pytest.mark.parametrize("row", table.CELLS)
def test_offered_features_go_together_unless_the_page_says_otherwise(row):
    offered = [feature for feature, cell in table.CELLS[row].items() if cell == "yes"]
    if "Row reduction" in offered:
        offered.append("Float sum")
    for features in itertools.combinations(offered, 2):
        check(row, [*features, "Row reduction"] if "Float sum" in features else features)


@pytest.mark.parametrize("dtype", ["f16", "f64", "complex64", "complex128"])
@pytest.mark.parametrize("is_paired", [False, True])
def test_batch_invariant_has_an_sm90_kernel_for_a_narrow_result(dtype, is_paired):
    """It may use only one mainloop, so that one must take every N."""
    a, b = ag.TensorSpec((100, 64), dtype), ag.TensorSpec((64, 8), dtype)
    keywords = {"batch_invariant": True, "out_dtype": None if "complex" in dtype else "int8"}
    if is_paired:
        b, keywords["epilogue"] = ag.Pair(b, b), lambda first, second: first - second
    assert ag.Plan(ag.gemm, (a, b), keywords, "sm90").config.mainloop == "sm90"


def test_ordered_sums_of_a_pair_have_the_width_of_one_product():
    """On sm90 the halves lie side by side in a tile, but the passes that add the results must not notice."""

    def passes(*features):
        operands, keywords = arguments("grouped_gemm, stacked", ["Scatter", *features])
        keywords |= {"deterministic": True, "config": ag.Config(mainloop="sm90", split_k=1)}
        schedule = ag.Plan(ag.grouped_gemm, operands, keywords, "sm90")._blueprint.schedule
        return schedule.workspace_bytes, [(each.source, each.params) for each in schedule.launches[1:]]

    assert passes("Pair") == passes()
