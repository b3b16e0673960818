"""A kernel's parameters. One list of fields gives the C++ struct, its bytes, and the slots that a call patches."""

from collections.abc import Sequence

from anygemm_builder.model.shapes import round_up
from anygemm_builder.problem.fields import Field, laid_out


class Params:
    """Fields laid out as a C++ compiler would."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = sorted(fields, key=lambda field: -field.alignment)
        data, self.slots, self.rows_at = laid_out(self.fields)
        self.data = data.ljust(round_up(len(data), self.fields[0].alignment), b"\0")

    def declaration(self) -> str:
        members = "".join(f"  {field.cpp_type} {field.name};\n" for field in self.fields)
        return f"struct Params {{\n{members}}};\nstatic_assert(sizeof(Params) == {len(self.data)});"
