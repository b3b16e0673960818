"""The collective builder, with the mainloops that the target's back end offers."""

from collections.abc import Sequence

from anygemm.backends import registry
from anygemm_builder.mainloops.contract import Mainloop
from anygemm_builder.model.target import Target
from anygemm_builder.selection import builder


class CollectiveBuilder(builder.CollectiveBuilder):
    """Chooses kernels for a `Target`, or for the name of one such as "sm90". It needs no device."""

    def __init__(self, target: Target | str, mainloops: Sequence[Mainloop] | None = None) -> None:
        target = registry.target_named(target)
        if mainloops is None:
            mainloops = registry.backend_named(target.backend).mainloops(target) if target.backend else builder.PORTABLE
        super().__init__(target, mainloops)
