"""What a framework keeps between the forward and the backward pass of one call."""

from collections.abc import Sequence
from typing import Any

from .backward import Backward
from .calls import Call, filled, is_number
from .convolutions import ConvBackward
from .framework import Framework
from .groups import GroupedBackward, SegmentsBackward
from .products import GemmBackward
from .recording import Recording, Spec, recording_of, spec_of

_BACKWARD: dict[str, type[Backward]] = {
    "gemm": GemmBackward,
    "conv": ConvBackward,
    "grouped_gemm": GroupedBackward,
    "segment_products": SegmentsBackward,
}


class Tape:
    """It holds no array. The framework keeps those, so that its checkpointing and its hooks apply to them."""

    def __init__(self, framework: Framework, call: Call, values: Sequence[Any], needed: tuple[bool, ...]) -> None:
        self.framework = framework
        self.specs: list[Spec] = [spec_of(framework, each) for each in values]
        self.numbers = [each if is_number(each) else None for each in values]
        self.recording: Recording = recording_of(call, tuple([each.kind for each in self.specs]), needed)

    def results(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Runs the call on those of its values that are arrays. Returns its results, and any others that it stored."""
        return self.recording.run(self.framework, filled(self.numbers, arrays))

    def kept(self, arrays: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """The arrays that `gradients` needs, given what `results` took and returned."""
        values = filled(self.numbers, arrays)
        return [values[at] for at in self.recording.kept_values] + [results[at] for at in self.recording.kept_results]

    def gradients(self, kept: Sequence[Any], gradients: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        """Takes the gradient of each result, or None. Returns that of each value that is needed and has one."""
        return self.backward(self.framework, kept).gradients(gradients, needed)

    def backward(self, framework: Framework, kept: Sequence[Any]) -> Backward:
        return _BACKWARD[self.recording.call.operation](framework, self.recording, self.specs, self.numbers, kept)
