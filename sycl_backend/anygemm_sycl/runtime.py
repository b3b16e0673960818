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


def cpu_runtime_problem() -> str | None:
    if (library := cpu_runtime()) is None:
        return "for the CPU, run `pip install intel-opencl-rt`"
    # It looks for its other files by splitting /proc/self/maps at spaces. It would list a device that cannot be opened.
    if any(each.isspace() or each == ":" for each in library):
        return f"Intel's CPU runtime cannot start from a path with a space or a colon, such as {library}"
    return None


def register_cpu_runtime() -> None:
    """OpenCL reads the variable once, at the process's first device query, whoever makes it."""
    listed = [entry for entry in os.environ.get(_VARIABLE, "").split(":") if entry]
    registered = any(os.path.basename(entry) == "libintelocl.so" and os.path.exists(entry) for entry in listed)
    if (library := cpu_runtime()) and not registered and not cpu_runtime_problem():
        os.environ[_VARIABLE] = ":".join([*listed, library])
