"""What the `sm80` and `sm90` mainloops share: which types the matrix units take, and how stages are filled."""

from anygemm_builder.mainloops.contract import Choice, Mainloop, Refusal
from anygemm_builder.model.dtypes import BF16, F16, F32, F64, FP8, I8, I32, U8, DType, promote
from anygemm_builder.model.shapes import round_up
from anygemm_builder.model.target import Target
from anygemm_builder.problem.fields import Field
from anygemm_builder.problem.matrix import Matrix
from anygemm_builder.problem.problem import Problem

TMA, CP_ASYNC, REALIGN, REGISTERS = "tma", "cp_async", "realign", "registers"
THREAD_LOADERS = (CP_ASYNC, REALIGN, REGISTERS)


class TensorCoreMainloop(Mainloop):
    has_fp8: bool

    def stage_type(self, problem: Problem, operand: Matrix) -> DType:
        """What an operand is multiplied as."""
        pair = {problem.a.dtype, problem.b.dtype}
        if pair <= {I8, U8}:
            return operand.dtype
        if pair <= set(FP8):
            return operand.dtype if self.has_fp8 else BF16  # which holds both kinds exactly
        return promote(problem.a.dtype, problem.b.dtype)

    def along_k(self, problem: Problem, operand: Matrix) -> bool:
        """Whether the lines of an operand's stage run along K."""
        return operand.row_major

    def refuses_types(self, problem: Problem) -> Refusal | None:
        dtype = self.stage_type(problem, problem.a)
        if problem.accumulator is F64 and dtype is not F64:
            return Refusal(f"matrix units cannot sum {dtype} in f64")
        if dtype is F32 and problem.precision == "ieee":
            return Refusal('matrix units round f32 to tf32; allow that with precision="tf32" or "tf32x3"')
        if dtype not in (F16, BF16, F32, F64, *FP8) and not (dtype in (I8, U8) and problem.accumulator is I32):
            return Refusal(
                f"matrix units cannot multiply {problem.a.dtype} by {problem.b.dtype} into {problem.accumulator}"
            )
        return None

    def access_bytes(self, problem: Problem, operand: Matrix) -> int:
        """How much of a line can be copied as it is, in one aligned access."""
        if operand.dtype is not self.stage_type(problem, operand):
            return 0
        return operand.lines(self.along_k(problem, operand)).access * operand.dtype.size

    def preferred_layout(self, problem: Problem, operand: Matrix) -> tuple[DType, bool]:
        dtype = self.stage_type(problem, operand)
        return dtype, operand.row_major or dtype.size == 1 or self.along_k(problem, operand)

    def gains_from_repack(self, problem: Problem, operand: Matrix) -> bool:
        return (
            self.access_bytes(problem, operand) < 16 or self.preferred_layout(problem, operand)[1] != operand.row_major
        )

    def thread_loader(self, problem: Problem, operand: Matrix) -> str:
        access = self.access_bytes(problem, operand)
        return CP_ASYNC if access >= 4 else REALIGN if access and not operand.indirect else REGISTERS

    def loaders_suit_operands(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        for name, operand, loader in zip("AB", (problem.a, problem.b), config.loaders, strict=True):
            if loader in (CP_ASYNC, REALIGN) and not self.access_bytes(problem, operand):
                return Refusal(f"{loader} needs {name}'s lines contiguous, and of the multiplied type")
            if loader == REALIGN and (operand.indirect or operand.dtype.size > 2):
                return Refusal(f"realign is for a strided {name} of 8-bit or 16-bit elements")
            if loader == CP_ASYNC and self.access_bytes(problem, operand) < 4:
                return Refusal(f"cp.async needs {name}'s lines aligned to 4 bytes")
        return None

    def stage_bytes(self, tile: tuple[int, int, int], problem: Problem) -> int:
        size = self.stage_type(problem, problem.a).size
        return sum(round_up(rows * tile[2] * size, 1024) for rows in tile[:2])

    def stage_cpp(self, problem: Problem, side: int) -> str:
        operand, rows = (problem.b, "kTileN") if side else (problem.a, "kTileM")
        along_k = str(self.along_k(problem, operand)).lower()
        return f"OperandTile<{self.stage_type(problem, operand).cpp}, Config::{rows}, Config::kTileK, {along_k}>"

    def thread_parts(
        self, problem: Problem, side: int, loader: str, threads: int, spare_registers: int
    ) -> tuple[Field, str]:
        """The parameter and the C++ loader of A (side 0) or B (side 1)."""
        operand = problem.b if side else problem.a
        along_k, arguments = self.along_k(problem, operand), f"{self.stage_cpp(problem, side)}, {threads}"
        field = operand.operand_field("ab"[side], along_k, operand.lines(along_k).access if loader == CP_ASYNC else 1)
        if loader == CP_ASYNC:
            return field, f"{'Indirect' if operand.indirect else 'Async'}CopyLoader<{arguments}>"
        if loader == REALIGN:
            return field, f"RealigningLoader<{arguments}, {chunks_in_flight(spare_registers)}>"
        return field, f"RegisterLoader<{arguments}>"


def chunks_in_flight(spare_registers: int) -> int:
    """For each thread of the realigning loader."""
    return max(1, min(16, spare_registers // 8))


def patch_columns(block_n: int, problem: Problem) -> int:
    """How much of a warp's strip goes through the epilogue at once: up to a 128-byte line of the output."""
    return min(64, 128 // (1 if problem.reduces_rows else problem.outputs[0].dtype.size), block_n & -block_n)


def rolls_epilogue(problem: Problem) -> bool:
    """Whether the epilogue is long enough to be compiled as a loop over patches."""
    return problem.epilogue_work > 40 or len(problem.epilogue.outputs) > 1


def direct_sink(problem: Problem) -> str:
    return f"DirectStore<Params, Epilogue, {problem.sink}>"
