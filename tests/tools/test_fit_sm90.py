import json
import runpy
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import anygemm as ag
from anygemm_cuda.mainloops import sm90_cost
from anygemm_cuda.mainloops.sm90_cost import Coefficients

tool = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "tools/fit_sm90.py")))


@pytest.fixture
def modelled(tmp_path):
    """A file in which every time is the builder's own estimate."""
    shapes = []
    for shape in tool.random_shapes(24, seed=1):
        plan = tool.workload_of(shape).plan(None, "sm90")
        candidates = ag.CollectiveBuilder("sm90").candidates(plan.problem, ag.Config(mainloop="sm90"))
        timings = [{"config": each.config.given(), "seconds": each.score} for each in candidates[:16:2] if each.score]
        shapes.append({"shape": shape, "timings": timings})
    file = tmp_path / "timings.json"
    file.write_text(json.dumps({"target": asdict(plan.target), "shapes": shapes}))
    return file


def test_the_fit_follows_the_builders_estimates_and_finds_a_slower_device(modelled):
    timings = tool.Timings.read([modelled])
    assert len(timings.seconds) > 100
    assert abs(timings.errors(Coefficients())).max() < 1e-9

    slower = Coefficients()._replace(launch=15000, multiply=1.5)
    timings.seconds = timings.seconds * np.exp(timings.errors(slower))
    fitted = tool.fit(timings)
    assert np.median(abs(timings.errors(Coefficients())[timings.held_out])) > 0.1
    assert abs(timings.errors(fitted)[timings.held_out]).max() < 0.03
    assert fitted.launch == pytest.approx(15000, rel=0.03)


def test_every_coefficient_is_written():
    wanted = Coefficients(*(0.125 * number for number in range(1, len(Coefficients._fields) + 1)))
    source = tool.with_defaults(Path(sm90_cost.__file__).read_text(), wanted)
    exec(source, written := {"__name__": sm90_cost.__name__, "__package__": sm90_cost.__package__})
    assert written["Coefficients"]() == pytest.approx(wanted, rel=5e-3)


def test_measuring_saves_times_that_can_be_fitted(gpu, tmp_path):
    if gpu.target.architecture != "sm90":
        pytest.skip("needs an SM90 GPU")
    tool.measure(tmp_path / "timings.json", shapes=2, configs=4, seed=0)
    timings = tool.Timings.read([tmp_path / "timings.json"])
    assert len(timings.seconds) == 8
    assert (timings.seconds > 1e-6).all()
