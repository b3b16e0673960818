"""Writes the wrapper of one wgmma instruction. It lists every accumulator register, so no header can hold them all."""

import textwrap

from anygemm.plugin import DType


def wgmma_source(columns: int, types: tuple[DType, DType], along_k: tuple[bool, bool]) -> str:
    names = ".".join({"f32": "tf32", "i8": "s8"}.get(dtype.cpp, dtype.cpp) for dtype in types)
    size, count = types[0].size, columns // 2
    if types[0].is_integer:
        accumulator, ptx_type, constraint, modifiers = "i32", "s32", "+r", ""
    else:
        accumulator, ptx_type, constraint, modifiers = "f32", "f32", "+f", ", 1, 1"
    if size == 2:  # only these can be read across their lines
        modifiers += "".join(f", {int(not each)}" for each in along_k)

    registers = textwrap.wrap(", ".join(f"%{i}" for i in range(count)), 100)
    operands = textwrap.wrap(", ".join(f'"{constraint}"(d[{i}])' for i in range(count)), 100)
    return "\n".join(
        [
            "struct Wgmma {",
            f"  static constexpr int kStepK = {32 // size};",
            f"  AG_DEVICE static void issue({accumulator} (&d)[{count}], u64 a, u64 b, bool add) {{",
            "    asm volatile(",
            f'        "{{.reg .pred add; setp.ne.b32 add, %{count + 2}, 0;"',
            f'        "wgmma.mma_async.sync.aligned.m64n{columns}k{32 // size}.{ptx_type}.{names} {{"',
            *(f'        "{line}"' for line in registers),
            f'        "}}, %{count}, %{count + 1}, add{modifiers};}}"',
            *(f"        {' ' if index else ':'} {line}" for index, line in enumerate(operands)),
            '        : "l"(a), "l"(b), "r"(int(add)));',
            "  }",
            "};",
        ]
    )
