"""Rules, cost models and kernels all follow the Atom and Sink records, and a mainloop's own config fields."""

import json
import pickle
from dataclasses import replace

import pytest

import anygemm as ag
from anygemm.plugin import Atom, LaneLayout, Problem, UniversalCpu, UniversalGpu
from anygemm_cuda.mainloops.atoms import mma_atoms

PAIRS = Atom("pairs", "acme::Pairs<Config>", header="acme/pairs.hpp", types=[("bf16", "bf16", "f32")], packing=2)
CPU, GPU = ag.CollectiveBuilder("avx512").target, ag.Target()


def problem_of(a, b=None, **keywords):
    specs = ag.TensorSpec((2048, 2048), a), ag.TensorSpec((2048, 2048), b or a)
    return ag.Plan(ag.gemm, specs, keywords, GPU).problem


def builder_with(atom, target):
    mainloop = UniversalCpu() if target.vector_bytes else UniversalGpu()
    mainloop.atoms = (*mainloop.atoms, atom)
    return ag.CollectiveBuilder(target, [mainloop])


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
def test_an_atom_is_chosen_by_its_types_rate_and_features(target):
    def chosen(atom, *types, features=()):
        return builder_with(atom, replace(target, features=features)).choose(problem_of(*types)).config.atom

    fast = replace(PAIRS, rate=512)
    assert chosen(fast, "bf16") == chosen(fast, "int8", "bf16") == "pairs"
    assert "pairs" not in (chosen(fast, "f32"), chosen(fast, "f16", "bf16"), chosen(replace(PAIRS, rate=1), "bf16"))
    gated = replace(fast, features=("acme_dot",))
    assert chosen(gated, "bf16", features=["acme_dot"]) == "pairs" != chosen(gated, "bf16")


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
def test_stages_keep_the_stored_type(target):
    builder, problem = builder_with(PAIRS, target), problem_of("bf16")
    (launch,) = builder.schedule(problem, builder.choose(problem, ag.Config(atom="pairs"))).launches
    assert launch.source.count("universal::Staged<bf16, 2, 1, false>") == 2
    assert "#include <anygemm/acme/pairs.hpp>" in launch.source


@pytest.mark.parametrize(
    ("atom", "dtype", "message"),
    [
        (PAIRS, "f32", "no atom multiplies f32 by f32"),
        (replace(PAIRS, features=("acme_dot",)), "bf16", "needs the feature 'acme_dot'"),
        (replace(PAIRS, precisions=("tf32",)), "bf16", 'precision="tf32"'),
        (replace(PAIRS, shape=(3, 1, 2)), "bf16", "multiple of 3x1x2"),
    ],
)
def test_an_atom_says_why_it_refuses(atom, dtype, message):
    with pytest.raises(ag.ConfigError, match=message):
        builder_with(atom, GPU).choose(problem_of(dtype), ag.Config(atom="pairs"))


def test_a_layout_must_cover_its_matrix():
    overlapping = LaneLayout(lane_steps=((0, 1),), element_steps=((0, 1),))
    with pytest.raises(ag.ArgumentError, match="2x2 sums over 2 lanes"):
        Atom("x", "X", shape=(2, 2, 1), lanes=2, layouts={"sums": overlapping})


def test_the_layouts_of_mma_are_those_of_the_ptx_manual():
    """For m16n8k16 on 16-bit elements, in the manual's terms of a group of four lanes and a place within it."""
    layouts = mma_atoms(80)[0].layouts
    for lane in range(32):
        group, place = divmod(lane, 4)
        for i in range(8):
            assert layouts["a"].position(lane, i) == (group + 8 * (i % 4 > 1), 2 * place + i % 2 + 8 * (i > 3))
        for i in range(4):
            assert layouts["b"].position(lane, i) == (group, 2 * place + i % 2 + 8 * (i > 1))
            assert layouts["sums"].position(lane, i) == (group + 8 * (i > 1), 2 * place + i % 2)


def test_a_target_that_names_only_its_architecture_has_that_ones_features():
    hopper = replace(ag.CollectiveBuilder("sm90").target, features=())
    assert ag.CollectiveBuilder(hopper).choose(problem_of("bf16")).config.mainloop == "sm90"
    without = replace(hopper, features=("cp_async", "mma"))
    assert ag.CollectiveBuilder(without).choose(problem_of("bf16")).config.mainloop == "sm80"


@pytest.mark.parametrize("asks_nothing", [False, True])
def test_a_reducing_sink_is_never_given_another_store_or_a_split(monkeypatch, asks_nothing):
    """Neither for an operation that has no constraints of its own, nor for one that overrides the usual ones."""
    product = problem_of("bf16")
    reducing = replace(product, sink=replace(product.sink, reduces_rows=True, takes_partial_sums=False))
    if asks_nothing:
        monkeypatch.setattr(Problem, "constrain", lambda self, request, target: request)
    builder = ag.CollectiveBuilder("sm90")
    valid = [each.config for each in builder.candidates(reducing) if each.score]
    assert {(each.mainloop, each.store) for each in valid} == {(x, "direct") for x in ("sm90", "sm80", "universal")}
    for config in (ag.Config(store="tma"), ag.Config(store="staged"), ag.Config(split_k=2)):
        with pytest.raises(ag.ConfigError, match=r"reduce|split"):
            builder.choose(reducing, config)


class Unrolled(UniversalGpu):
    extra_fields = {"unroll": (1, 2, 4)}  # noqa: RUF012

    def seconds(self, config, problem, target):
        return super().seconds(config, problem, target) / config.extra["unroll"]

    def parts(self, config, problem, target):
        parts = super().parts(config, problem, target)
        return replace(parts, constants={**parts.constants, "kUnroll": config.extra["unroll"]})


def test_a_mainloop_may_add_config_fields():
    builder, problem = ag.CollectiveBuilder(GPU, [UniversalGpu(), Unrolled()]), problem_of("f32")
    assert builder.choose(problem).config.extra == {"unroll": 4}
    candidate = builder.choose(problem, ag.Config(extra={"unroll": 1}))
    assert "kUnroll = 1;" in builder.schedule(problem, candidate).launches[0].source

    config = candidate.config
    assert json.loads(config.to_json())["extra"] == {"unroll": 1}
    assert {config, ag.Config.from_json(config.to_json()), pickle.loads(pickle.dumps(config))} == {config}
    assert eval(repr(config), {"Config": ag.Config}) == config
    for extra, message in (
        ({"unroll": "1; #error"}, "can only be 1 or 2 or 4"),
        ({"unrol": 1}, "no extra field 'unrol'"),
    ):
        with pytest.raises(ag.ConfigError, match=message):
            builder.choose(problem, ag.Config(extra=extra))
    with pytest.raises(ag.ConfigError, match="dict from names"):
        ag.Config(extra={"unroll": [1]})
