"""Lets an atom prove itself on a product with a known answer, before its first use on a device.

A compiler may drop inline assembly without a word, and some atoms have never run on real hardware.
"""

import contextlib
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from anygemm import _core
from anygemm.arrays import transfer
from anygemm.arrays.libraries import NUMPY
from anygemm.arrays.quantized_bytes import Parts, to_bytes
from anygemm.backends.protocol import Device, Stream
from anygemm.compilation import kernels
from anygemm_builder.codegen.schedule import Schedule
from anygemm_builder.mainloops.atoms import Atom
from anygemm_builder.mainloops.contract import Mainloop
from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import U8, DType
from anygemm_builder.model.errors import BackendError
from anygemm_builder.model.quantized import INT8, UINT4, Encoding, QuantizedArgument, Storage
from anygemm_builder.model.target import Target
from anygemm_builder.model.tensors import ArrayArgument, TensorSpec
from anygemm_builder.operations.fusion import Fusion
from anygemm_builder.operations.gemm import gemm_problem
from anygemm_builder.problem.problem import Problem
from anygemm_builder.selection.candidates import Candidate

from .collective import CollectiveBuilder

_M, _N, _K = 37, 83, 203
"""Each ends inside a block, and K inside a word."""
_STORAGES = Storage(Encoding(INT8, (1, 128)), (_M, _K), True), Storage(Encoding(UINT4, (1, 128)), (_N, _K), True)
"""The operands of an atom that takes codes."""


class AtomWarning(UserWarning):
    """Warns that an atom, the instruction that a kernel multiplies with, failed its test. Calls go on without it."""


class _Claim(NamedTuple):
    """The claim that an atom multiplies these types correctly on this device."""

    device: Device
    atom: Atom
    types: tuple[DType, DType, DType]


_verdicts: dict[_Claim, bool] = {}
_ignored: dict[Device, frozenset[str]] = {}
"""The features whose atoms have failed."""


def trusted(target: Target, device: Device) -> Target:
    """The target with only those features that the device has, and that no atom has failed with."""
    if target is device.target and device not in _ignored:
        return target
    is_foreign = target.vector_bytes != device.target.vector_bytes  # its instructions need other registers
    present = set() if is_foreign else {*target.features} & {*device.target.features}
    return replace(target, features=tuple(present - _ignored.get(device, frozenset())))


def hold(
    builder: CollectiveBuilder, problem: Problem, device: Device, chosen: Candidate, schedule: Schedule, pinned: bool
) -> bool:
    """Proves the atoms that calls like this one may use. Returns False if one failed, so the caller must choose again.

    `chosen` is the call's own kernel. Its `schedule` is compiled beside the proofs, so that the call waits only once.
    If the caller has `pinned` the atom, no other is run, which lets a user avoid an atom that hangs.
    """
    claims: dict[_Claim, Mainloop] = {}
    for mainloop in builder.mainloops:
        others = [] if pinned or mainloop.on_request else mainloop.usable_atoms(problem, builder.target)
        uses = [(atom, problem) for atom in others]
        if mainloop is chosen.mainloop and any(each.proves_itself for each in mainloop.records):
            seen = problem.transposed() if chosen.config.swap else problem
            uses.append((mainloop.atom_named(str(chosen.config.atom), seen), seen))
        for atom, operands in uses:
            if atom.proves_itself and (types := atom.staged(operands)):
                claims[_Claim(device, atom, types)] = mainloop

    proofs = [_Proof(claim, mainloop) for claim, mainloop in claims.items() if claim not in _verdicts]
    if untried := [each.schedule for each in proofs if each.verdict.read() is None]:
        with contextlib.suppress(BackendError):  # whichever failed will fail again, by itself
            kernels.prepare(device, [*untried, schedule])
    for proof in proofs:
        _verdicts[proof.claim] = proof.passes()
    return not _ignored.get(device, frozenset()).intersection(builder.target.features)


class _Proof:
    """A small product that tests one claim, and its cached verdict."""

    def __init__(self, claim: _Claim, mainloop: Mainloop) -> None:
        self.claim, (device, atom, types) = claim, claim
        shapes = (_M, _K), (_K, _N), (_M, _N)
        a, b, out = (ArrayArgument(at, TensorSpec(shapes[at], dtype)) for at, dtype in enumerate(types))
        if atom.takes_codes:
            a, b = (
                QuantizedArgument(at, TensorSpec(storage.nbytes, U8), storage=storage, turned=at == 1)
                for at, storage in enumerate(_STORAGES)
            )
        problem, _ = gemm_problem(a, b, Fusion().settled([out], shapes[2]), [out], atom.precisions[0])
        builder = CollectiveBuilder(device.target, [mainloop])
        self.schedule = builder.schedule(problem, builder.choose(problem, Config(atom=atom.name, split_k=1)))
        self.verdict = kernels.Verdict(device, self.schedule)

    def passes(self) -> bool:
        device, atom, (a, b, _) = self.claim
        fault = f"gave a wrong {a} x {b} product"
        if (passed := self.verdict.read()) is None:
            try:
                self.verdict.write(passed := self._run())
            except BackendError:  # such as an assembler that is too old. That may be mended, so it is not cached.
                passed, fault = False, "could not be compiled or run"
        if not passed:
            _ignored[device] = _ignored.get(device, frozenset()) | {atom.features[-1]}
            warnings.warn(f"the {atom.name} atom {fault} on {device!r}, so it is not used", AtomWarning, stacklevel=2)
        return passed

    def _run(self) -> bool:
        device, atom, (a_type, b_type, sum_type) = self.claim
        a, b = _operand((_M, _K), a_type, 1), _operand((_K, _N), b_type, 2)
        out = np.zeros((_M, _N), sum_type.numpy)
        stored = a, b
        if atom.takes_codes:
            b >>= 4
            stored = _with_scales_of_one(a, _STORAGES[0]), _with_scales_of_one(b.T, _STORAGES[1])
        views = [transfer.upload(NUMPY.view(each), device, Stream()) for each in (*stored, out)]
        kernels.program(device, self.schedule).run(_core.Arguments(str, tuple(views), 2, 1), 0, True)
        expected = (a.astype(np.int64)[:, :, None] * b.astype(np.int64)).sum(1).astype(out.dtype)
        return np.array_equal(transfer.to_numpy(views[2], device, Stream()), expected)


def _with_scales_of_one(codes: np.ndarray[Any, Any], storage: Storage) -> np.ndarray[Any, Any]:
    scales = np.ones((storage.rows, storage.blocks), np.float32)
    return to_bytes(Parts(codes.view(np.uint8), [scales, None, None]), storage)


def _operand(shape: tuple[int, int], dtype: DType, seed: int) -> np.ndarray[Any, Any]:
    """Integers over their whole range, or floats that are small whole numbers. Either way the sums are exact."""
    low, high = (np.iinfo(dtype.numpy).min, dtype.highest) if dtype.is_integer else (-4, 4)
    return np.random.default_rng(seed).integers(low, high, shape, endpoint=True).astype(dtype.numpy)
