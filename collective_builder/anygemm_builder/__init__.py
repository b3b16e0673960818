"""The collective builder: from a problem and a target to C++ source and a list of launches. It needs no device."""

from .moved import redirect

redirect(
    __name__,
    {
        "config": "model.config",
        "conv": "operations.conv",
        "conv.arguments": "operations.conv.arguments",
        "dtypes": "model.dtypes",
        "errors": "model.errors",
        "target": "model.target",
        "tensors": "model.tensors",
        "tracing": "epilogue.tracing",
    },
)
