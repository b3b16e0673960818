"""The collective builder: from a problem and a target to C++ source and a list of launches. It needs no device.

A problem passes through the folders in this order. docs/glossary.md defines their terms.

    operations/   poses a call as a `Problem`, and later lowers it to launches
    selection/    lists the configs that could compute it, and picks the one with the best score
    mainloops/    offers those configs, and names the C++ parts of the winner
    codegen/      writes each launch's source and parameters

`problem/`, `epilogue/` and `model/` hold the records that those steps share. `include/` holds the C++ templates.
"""

from .moved import redirect

# Pickles of release 4b60035 name these modules, which are now in `model`.
for _name in ("config", "dtypes", "errors", "target", "tensors"):
    redirect([f"{__name__}.{_name}"], f"{__name__}.model.{_name}")
