"""Writes the wrapper of one wgmma instruction. It lists every accumulator register, so no header can hold them all."""

import textwrap

from anygemm.plugin import DType


def wgmma_source(columns: int, types: tuple[DType, DType], along_k: tuple[bool, bool], from_registers: bool) -> str:
    """With `from_registers`, A is four words of each lane, and not a descriptor."""
    names = ".".join({"f32": "tf32", "i8": "s8"}.get(dtype.cpp, dtype.cpp) for dtype in types)
    size, count = types[0].size, columns // 2
    if types[0].is_integer:
        accumulator, ptx_type, constraint, modifiers = "i32", "s32", "+r", ""
    else:
        accumulator, ptx_type, constraint, modifiers = "f32", "f32", "+f", ", 1, 1"
    if size == 2:  # only these can be read across their lines
        modifiers += "".join(f", {int(not each)}" for each in along_k[from_registers:])

    registers = textwrap.wrap(", ".join(f"%{i}" for i in range(count)), 100)
    operands = textwrap.wrap(", ".join(f'"{constraint}"(d[{i}])' for i in range(count)), 100)
    a_inputs = [f'"r"(a[{i}])' for i in range(4)] if from_registers else ['"l"(a)']
    b_at = count + len(a_inputs)
    a_operand = f"{{{', '.join(f'%{i}' for i in range(count, b_at))}}}" if from_registers else f"%{count}"
    a_parameter = "const u32 (&a)[4]" if from_registers else "u64 a"
    return "\n".join(
        [
            "struct Wgmma {",
            f"  static constexpr int kStepK = {32 // size};",
            f"  AG_DEVICE static void issue({accumulator} (&d)[{count}], {a_parameter}, u64 b, bool add) {{",
            "    asm volatile(",
            f'        "{{.reg .pred add; setp.ne.b32 add, %{b_at + 1}, 0;"',
            f'        "wgmma.mma_async.sync.aligned.m64n{columns}k{32 // size}.{ptx_type}.{names} {{"',
            *(f'        "{line}"' for line in registers),
            f'        "}}, {a_operand}, %{b_at}, add{modifiers};}}"',
            *(f"        {' ' if index else ':'} {line}" for index, line in enumerate(operands)),
            f'        : {", ".join(a_inputs)}, "l"(b), "r"(int(add)));',
            "  }",
            "};",
        ]
    )
