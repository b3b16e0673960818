"""The matrix shape of `universal`. tests/portability runs every record in its software form."""

import subprocess
from dataclasses import replace
from itertools import product
from unittest.mock import Mock

import pytest

import anygemm as ag
from anygemm import conformance
from anygemm.conformance import atoms
from anygemm.plugin import LaneLayout, include_directory
from anygemm_builder.mainloops.arrangement import arranged
from anygemm_builder.mainloops.gpu_atoms import FORMS
from anygemm_sycl.targets import target_of

RECORDS = [pytest.param(each.hardware, id=f"{each.hardware.name}-{each.hardware.types[0].a}") for each in FORMS]
BLOCKS = [(64, 64), (32, 64), (32, 32), (16, 16)]


def square(dtype):
    return (ag.TensorSpec((4096, 4096), dtype),) * 2


@pytest.mark.parametrize(
    ("target", "dtype", "atom"),
    [
        ("sm70", "f16", "mma_sm70"),
        ("sm70", "int8", "scalar"),
        ("sm75", "f16", "mma_sm75"),
        ("sm75", "uint8", "mma_sm75"),
        ("sm75", "bf16", "scalar"),
        ("xe-lp", "f16", "scalar"),
        ("xe-hpg", "bf16", "dpas8"),
        ("xe-hpc", "int8", "dpas16"),
        ("xe2", "f16", "dpas16"),
        ("gfx90a", "f64", "mfma"),
        ("gfx90a", "int8", "mfma_i8_k16"),
        ("gfx942", "uint8", "mfma_i8_k32"),
        ("gfx1100", "f32", "scalar"),
    ],
)
def test_each_target_gets_its_instruction(target, dtype, atom):
    assert ag.Plan(ag.gemm, square(dtype), {}, target).config.atom == atom


def test_from_sm80_on_it_runs_only_when_it_is_named():
    def chosen(**fields):
        config = ag.Plan(ag.gemm, square("bf16"), {"config": ag.Config(**fields)}, "sm80").config
        return config.mainloop, config.atom

    assert chosen() == chosen(atom="mma") == ("sm80", "mma")
    assert chosen(mainloop="universal") == ("universal", "mma")
    assert chosen(mainloop="universal", tile=(64, 64, 16), block=(4, 4)) == ("universal", "scalar")


def test_a_software_form_runs_only_when_its_atom_is_named():
    problem = ag.Plan(ag.gemm, square("f16"), {}, "avx2").problem
    for config in (None, ag.Config(mainloop="universal")):
        assert not any(each.mainloop.in_software for each in ag.CollectiveBuilder("avx2").candidates(problem, config))


@pytest.fixture(scope="module")
def banks(tmp_path_factory):
    """For each (row, chunk) of a stage, which 16 of the 128 bytes that are served at once it is in."""
    program, folders = tmp_path_factory.mktemp("banks") / "banks", ["anygemm_builder", "anygemm_cpu"]
    source = """
#include <cstdio>
#include <anygemm/universal/chunk_stage.hpp>
int main() {
  using Stage = anygemm::universal::ChunkStage<char, 64, 128>;
  for (int i = 0; i < 64 * 8; ++i) std::printf("%u ", Stage::offset(i / 8, i % 8 * 16));
}"""
    line = ["g++", "-std=c++20", "-xc++", "-", "-o", program, *(f"-I{include_directory(each)}" for each in folders)]
    subprocess.run(line, input=source, text=True, check=True)
    offsets = list(map(int, subprocess.check_output([program]).split()))
    assert sorted(offsets) == list(range(0, 64 * 128, 16))
    return {place: offset // 16 % 8 for place, offset in zip(product(range(64), range(8)), offsets, strict=True)}


def has_conflict(banks, chunks):
    return len({banks[each] for each in chunks}) < len(set(chunks))


def test_the_stores_of_a_stage_have_no_bank_conflicts(banks):
    along_k = [[(0, chunk) for chunk in range(8)], *(list(product((0, apart), range(4))) for apart in (1, 2))]
    across = [[(apart * lane, 0) for lane in range(8)] for apart in (1, 2, 4, 8)]
    assert not any(has_conflict(banks, each) for each in along_k + across)


@pytest.mark.parametrize("atom", RECORDS)
def test_the_reads_of_a_stage_have_no_bank_conflicts(banks, atom):
    """Eight lanes are served together. For a CDNA wave they are, for example, lanes 0 to 3 and 20 to 23."""
    together, staged = [0, 1, 2, 3, 20, 21, 22, 23] if atom.lanes == 64 else range(8), atom.types[0].a
    for block in BLOCKS:
        arrangement = arranged(atom, staged, block)
        for reads in (arrangement.a, arrangement.b):
            places = (LaneLayout(reads.lanes, ()).position(lane, 0) for lane in together)
            assert not has_conflict(banks, [(row, k * staged.size // 16) for row, k in places])


def _swap_steps(layout):
    first, second, *rest = layout.lane_steps
    return layout._replace(lane_steps=(second, first, *rest))


@pytest.mark.parametrize("planted", [None, "a", "b", "sums"])
def test_a_planted_error_in_a_layout_fails_conformance(sycl, monkeypatch, planted):
    (subject,) = (each for each in conformance.subjects(sycl, in_software=True) if each.atom == "software_wmma_gfx12")
    atom = subject.mainloop.records[0]
    if planted:
        atom = replace(atom, layouts={**atom.layouts, planted: _swap_steps(atom.layouts[planted])})
    monkeypatch.setattr(subject.mainloop, "atoms", [atom])
    # Kernels are remembered by config, so each case takes its own tile.
    rows = {None: 16, "a": 32, "b": 64, "sums": 128}[planted]
    config = ag.Config(atom=atom.name, tile=(rows, 16, 16), block=(16, 16), split_k=1)
    case = replace(atoms.Trial(atom, atom.types[0][:2], "ieee").one_tile(subject), config=config)
    if planted:
        with pytest.raises(conformance.Failure, match="elements are wrong"):
            case.check(subject)
    else:
        assert case.check(subject).shape == (case.m, case.n)


def test_batch_invariance_keeps_one_atom_whatever_the_alignment():
    def atom_at(m):
        operands = ag.TensorSpec((m, 512), "f16", byte_strides=(2, 2 * m)), ag.TensorSpec((512, 512), "f16")
        keywords = {"config": ag.Config(tile=(128, 128, 32)), "batch_invariant": True}
        return ag.Plan(ag.gemm, operands, keywords, "xe-hpg").config.atom

    assert {atom_at(m) for m in (1, 7, 64, 1001)} == {"dpas8"}


@pytest.mark.parametrize(
    ("lanes", "generation", "has_units", "expected"),
    [
        (8, 12, False, ("xe-hpg", ())),
        (16, 12, True, ("xe-hpc", ("dpas", "dpas16"))),
        (16, 20, True, ("xe2", ("dpas", "dpas16"))),
    ],
)
def test_an_intel_gpu_is_recognised(lanes, generation, has_units, expected):
    device = Mock(
        is_cpu=False, vendor="Intel", sub_group_sizes=[32, lanes], max_compute_units=160, has_aspect_fp64=False
    )
    device.configure_mock(
        name="Arc", max_work_group_size=512, local_mem_size=65536, global_mem_size=2**33, global_mem_cache_size=1
    )
    target = target_of(device, has_units, generation)
    assert (target.architecture, target.features) == expected
