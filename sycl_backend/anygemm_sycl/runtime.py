"""Makes the CPU runtime in the `intel-opencl-rt` wheel visible to OpenCL, which the wheel itself does not do."""

import os
from functools import cache
from importlib import metadata

_VARIABLE = "OCL_ICD_FILENAMES"


@cache
def cpu_runtime() -> str | None:
    try:
        listed = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return None
    return next((os.path.realpath(str(file.locate())) for file in listed if file.name == "libintelocl.so"), None)


def register_cpu_runtime() -> None:
    """OpenCL reads the variable once, at the process's first device query, whoever makes it."""
    listed = [entry for entry in os.environ.get(_VARIABLE, "").split(":") if entry]
    if (library := cpu_runtime()) and not any(
        os.path.basename(entry) == "libintelocl.so" and os.path.exists(entry) for entry in listed
    ):
        os.environ[_VARIABLE] = ":".join([*listed, library])
