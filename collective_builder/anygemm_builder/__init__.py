"""The collective builder: from a problem and a target to C++ source and a list of launches. It needs no device."""

from .moved import redirect

# Pickles of release 4b60035 name these modules, which are now in `model`.
for _name in ("config", "dtypes", "errors", "target", "tensors"):
    redirect([f"{__name__}.{_name}"], f"{__name__}.model.{_name}")
