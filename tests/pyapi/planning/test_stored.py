import io
import pickle
import runpy
from pathlib import Path

import pytest

import anygemm as ag

CALLS = runpy.run_path(str(Path(__file__).parents[3] / "tools/pin_release.py"))["calls"]()


class PublicNamesOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert module == "anygemm" and name in ag.__all__, f"the pickle names {module}.{name}"
        return super().find_class(module, name)


@pytest.mark.parametrize("call", CALLS)
def test_a_pickled_plan_names_nothing_private(call):
    operation, operands, arrays, options = CALLS[call]
    plan = ag.Plan(operation, operands, arrays | options, "sm90")
    loaded = PublicNamesOnly(io.BytesIO(pickle.dumps(plan))).load()
    assert (loaded.config, loaded.source) == (plan.config, plan.source)


def test_a_plan_of_a_later_format_is_refused(monkeypatch):
    square = ag.TensorSpec((8, 8), "f32")
    with monkeypatch.context() as later:
        later.setattr("anygemm.planning.stored.FORMAT", 2)
        pickled = pickle.dumps(ag.Plan(ag.gemm, (square, square), {}, "sm90"))
    with pytest.raises(ag.ArgumentError, match=r"format 2.*upgrade"):
        pickle.loads(pickled)
