import numpy as np
import pytest

import anygemm as ag
from anygemm import conformance
from anygemm.arrays.placement import default_device
from anygemm.conformance import atoms
from anygemm.conformance.outcome import lanes_holding
from anygemm.plugin import Atom, Device, UniversalGpu
from anygemm_cuda.backend import CudaBackend
from anygemm_cuda.mainloops.atoms import mma_atoms

# Another back end's CPU device gets the quick run of tests/portability.
DEVICES = [device for device in ag.devices() if device.kind != "cpu" or device.plugin is default_device().plugin]
SUBJECTS = [subject for device in DEVICES for subject in conformance.subjects(device)]
PLAIN_STAGES = ("launch", "barrier", "copies", "gemm", "edges")
BY_TRIAL = (atoms.one_tile, atoms.partial_tiles)


def gets_every_check(subject):
    """On a CPU, the shape for GPUs gets a quick run of the plain products here, and all checks in tests/portability."""
    return subject.device.kind != "cpu" or subject.is_first


def is_slow(subject, trial):
    """On a CPU, `make test` gives each kind of type to the main atom and to instructions, and three to the others."""
    if subject.device.kind != "cpu" or trial.atom.types is not None:
        return False
    if subject.is_first and trial.atom.name == subject.atom:
        return not trial.is_essential
    return trial.types[0] is not trial.types[1] or trial.types[0].name not in ("f32", "bf16", "int8")


CHECKS = [
    pytest.param(subject, check, id=f"{subject}-{stage}-{check.__name__}")
    for subject in SUBJECTS
    for stage, checks in conformance.STAGES.items()
    for check in (checks if gets_every_check(subject) else checks[:1])
    if check not in BY_TRIAL and (gets_every_check(subject) or stage in PLAIN_STAGES)
]
# To save compiles, only a subject's own atom gets more types than a quick run gives it.
TRIALS = [
    pytest.param(subject, trial, id=f"{subject}-{trial}", marks=[pytest.mark.slow] * is_slow(subject, trial))
    for subject in SUBJECTS
    for trial in atoms.trials(subject)
    if trial.is_essential or (trial.atom.name == subject.atom and gets_every_check(subject))
]


def run(check, *arguments):
    try:
        check(*arguments)
    except conformance.Skipped as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize(("subject", "check"), CHECKS)
def test_stage(subject, check):
    run(check, subject)


@pytest.mark.parametrize(("subject", "trial"), TRIALS)
def test_atom(subject, trial):
    """The two checks share a kernel, so one test runs both."""
    for check in BY_TRIAL:
        run(check, subject, trial)


def test_there_is_something_to_test():
    assert SUBJECTS, "no device was found; `anygemm devices` says why"


def absent_device(target, backend):
    return Device(backend, 0, target.name, target, memory=(12, 0), token=0)


def test_every_matrix_instruction_of_hopper_has_a_kernel_in_each_type_that_it_lists():
    subjects = conformance.subjects(absent_device(ag.CollectiveBuilder("sm90").target, CudaBackend()))
    with_units = [each for each in subjects if each.atom != "scalar"]
    assert {each.mainloop.name for each in with_units} == {"sm80", "sm90", "universal"}
    for subject in with_units:
        trials = [each for each in atoms.trials(subject) if each.atom.types and each.is_essential]
        plain = [atom for atom in subject.mainloop.records if type(atom) is Atom]  # the others take quantised operands
        listed = {(atom, types[:2]) for atom in plain for types in atom.types}
        assert listed <= {(each.atom, each.types) for each in trials}
        assert [each.config(subject).atom for each in trials] == [each.atom.name for each in trials]


def test_an_atom_that_cannot_run_is_skipped_with_the_reason():
    class Acme(UniversalGpu):
        atoms = (
            Atom("gated", "Gated", types=[("f16", "f16", "f32")], features=["acme_dot"]),
            Atom("narrow", "Narrow", types=[("f16", "f16", "f16")]),
        )

    mainloop = Acme()
    subject = conformance.Subject(absent_device(ag.Target(), CudaBackend()), mainloop, None, ("gated", "narrow"))
    (outcome,) = conformance.run([subject], ["atom"], quick=True)
    assert (outcome.passed, outcome.failure) == ([], None)
    assert "needs the feature 'acme_dot'" in outcome.skipped["gated in f16"]
    assert "summed in f32" in outcome.skipped["narrow in f16"]
    assert "skipped: gated in f16 (the gated atom needs" in str(outcome)


def test_a_wrong_element_is_traced_to_its_lanes():
    """In the PTX manual's terms, row 9 is in group 1, and column 5 in group 5 of B and at place 2 of the sums."""
    lanes = lanes_holding(mma_atoms(80)[0], np.array([[16 + 9, 8 + 5]]), k=16 + 6)
    assert lanes == {"sums": [4 * 1 + 2], "a": [4 * 1 + 3], "b": [4 * 5 + 3]}
