"""What the `sm80` and `sm90` mainloops share: how stages are laid out and filled, and how results leave."""

from collections.abc import Collection, Sequence

from anygemm import Target
from anygemm.plugin import Atom, Choice, DType, Field, Mainloop, Operand, Problem, Refusal, round_up
from anygemm_cuda.targets import capability_of, features_of

from .quantized import CODES, code_stage_bytes, encoding_of, has_runs_of_codes, unit_of

TMA, CP_ASYNC, REALIGN, REGISTERS = "tma", "cp_async", "realign", "registers"
THREAD_LOADERS = (CP_ASYNC, REALIGN, REGISTERS, CODES)
_LONG_EPILOGUE = 80
"""The work past which patches are narrow. Each column has a copy of the epilogue, and 64 compile too slowly."""


class TensorCoreMainloop(Mainloop):
    batch_invariant = suits_neighbours = has_room_for_tiles = True
    streams_codes = False
    """Whether a narrow tile marks its codes to leave L2 first, as few other tiles will read them."""

    def features(self, target: Target) -> Collection[str]:
        """The features of the architecture, which is what NVRTC compiles for. A target's own list can narrow them."""
        return [each for each in features_of(capability_of(target)) if each in target.features or not target.features]

    def atom_for(self, problem: Problem) -> Atom:
        """The first atom that takes the problem's types. The builder has made sure that there is one."""
        return next(each for each in self.records if each.staged(problem))

    def stage_type(self, problem: Problem, operand: Operand) -> DType:
        """The type that an operand is multiplied as."""
        staged = self.atom_for(problem).staged(problem)
        assert staged is not None
        return staged.a if operand is problem.a else staged.b

    def access_bytes(self, problem: Problem, operand: Operand) -> int:
        """How much of a line can be copied as it is, in one aligned access."""
        return operand.copyable_bytes(self.stage_type(problem, operand), self.along_k(problem, operand))

    def along_k(self, problem: Problem, operand: Operand) -> bool:
        """Whether the lines of an operand's stage run along K."""
        return operand.row_major

    def preferred_layout(self, problem: Problem, operand: Operand) -> tuple[DType, bool]:
        dtype = self.stage_type(problem, operand)
        return dtype, operand.row_major or dtype.size == 1 or self.along_k(problem, operand)

    def gains_from_repack(self, problem: Problem, operand: Operand) -> bool:
        _, along_k = self.preferred_layout(problem, operand)
        return self.access_bytes(problem, operand) < 16 or along_k != operand.row_major

    def can_stage_codes(self, problem: Problem, operand: Operand) -> bool:
        """Whether the operand's stage can hold its codes as they are.

        Past the end of K such a stage need not give zeros. So both operands get one only if K is whole slabs.
        """
        if not has_runs_of_codes(operand) or self.stage_type(problem, operand).size != 2:
            return False
        return operand is problem.a or not has_runs_of_codes(problem.a) or problem.k % 64 == 0

    def thread_loader(self, problem: Problem, operand: Operand) -> str:
        """The fastest loader that uses threads and can read this operand."""
        if self.can_stage_codes(problem, operand):
            return CODES
        access = self.access_bytes(problem, operand)
        if access >= 4:
            return CP_ASYNC
        return REALIGN if access and not operand.indirect else REGISTERS

    def loaders_suit_operands(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        for name, operand, loader in zip("AB", (problem.a, problem.b), config.loaders, strict=True):
            if loader in (CP_ASYNC, REALIGN) and not self.access_bytes(problem, operand):
                return Refusal(f"{loader} needs {name}'s lines contiguous, and of the multiplied type")
            if loader == CODES and not self.can_stage_codes(problem, operand):
                return Refusal(
                    f"{CODES!r} is for an {name} quantised along K in blocks of 16 or more, as 16-bit floats"
                )
            if loader == CODES and (
                config.tile[2] not in (32, 64, 128, 256, 512)
                or (config.loaders == (CODES, CODES) and problem.k % config.tile[2])
            ):
                return Refusal(
                    "a slab of codes must be a power of two from 32 to 512, and with two such operands divide K"
                )
            if loader == REALIGN and (operand.indirect or operand.dtype.size > 2):
                return Refusal(f"realign is for a strided {name} of 8-bit or 16-bit elements")
            if loader == CP_ASYNC and self.access_bytes(problem, operand) < 4:
                return Refusal(f"cp.async needs {name}'s lines aligned to 4 bytes")
        return None

    def stage_bytes(self, tile: tuple[int, int, int], loaders: Sequence[str], problem: Problem) -> int:
        atom, total = self.atom_for(problem), 0
        for operand, rows, loader in zip((problem.a, problem.b), tile, loaders, strict=False):
            if loader == CODES and operand.codes:
                size = code_stage_bytes(operand, rows, tile[2])
            else:
                size = rows * tile[2] * self.stage_type(problem, operand).size
                size += rows * encoding_of(operand).scale.size if atom.takes_codes else 0
            total += round_up(size, 1024)
        return total

    def stage_cpp(self, problem: Problem, side: int, widest: int = 128) -> str:
        """The stage of A (side 0) or B (side 1), in blocks of up to `widest` bytes."""
        operand, rows = (problem.b, "kTileN") if side else (problem.a, "kTileM")
        along_k = str(self.along_k(problem, operand)).lower()
        element, narrow = self.stage_type(problem, operand).cpp, f", {widest}" if widest < 128 else ""
        return f"OperandTile<{element}, Config::{rows}, Config::kTileK, {along_k}{narrow}>"

    def thread_parts(
        self, config: Choice, problem: Problem, side: int, threads: int, spare_registers: int
    ) -> tuple[Field, str]:
        """The parameter and the C++ loader of A (side 0) or B (side 1)."""
        operand, loader = problem.b if side else problem.a, config.loaders[side]
        along_k, arguments = self.along_k(problem, operand), f"{self.stage_cpp(problem, side)}, {threads}"
        field = operand.operand_field("ab"[side], along_k, operand.access_along(along_k) if loader == CP_ASYNC else 1)
        if loader == CODES and operand.codes:
            sizes = f"Config::kTile{'MN'[side]}, Config::kTileK, {unit_of(operand, config.tile[2])}"
            stage = f"CodeStage<{operand.codes.cpp_encoding}, {self.stage_type(problem, operand).cpp}, {sizes}>"
            streams = self.streams_codes and config.tile[1 - side] <= 64
            return field, f"CodeLoader<{stage}, {threads}, {str(streams).lower()}>"
        if loader == CP_ASYNC:
            return field, f"{'Indirect' if operand.indirect else 'Async'}CopyLoader<{arguments}>"
        if loader == REALIGN:
            return field, f"RealigningLoader<{arguments}, {chunks_in_flight(spare_registers)}>"
        return field, f"RegisterLoader<{arguments}>"


def code_stages(config: Choice) -> tuple[bool, ...] | None:
    """Which of the caller's operands are expanded in registers, where a weight may be rounded twice; or None."""
    found = tuple(each == CODES for each in config.loaders[:: -1 if config.swap else 1])
    return found if any(found) else None


def chunks_in_flight(spare_registers: int) -> int:
    """How many 16-byte chunks each thread of the realigning loader has registers for."""
    return max(1, min(16, spare_registers // 8))


def patch_columns(block_n: int, problem: Problem) -> int:
    """How much of a warp's strip goes through the epilogue at once: up to a 128-byte line of the output."""
    block_n //= 2 if problem.b.abreast else 1
    if problem.epilogue_work > _LONG_EPILOGUE:
        return min(16, block_n & -block_n)
    return min(64, 128 // (problem.outputs[0].dtype.size if problem.sink.stores else 1), block_n & -block_n)


def rolls_epilogue(problem: Problem) -> bool:
    """Whether the epilogue is long enough to be compiled as a loop over patches."""
    return problem.epilogue_work > 40 or len(problem.stored) > 1


def patch_sink(problem: Problem, template: str = "DirectStore<") -> str:
    """The C++ sink. `template` is the start of one that hands on to a portable sink."""
    sink = f"{template}Params, Epilogue, {problem.sink.cpp_type}>"
    return f"PairedPatches<Config, {sink}>" if problem.repeats_tiles else sink


def sink_headers(problem: Problem) -> list[str]:
    return ["cuda/paired_patches.hpp"] if problem.repeats_tiles else []
