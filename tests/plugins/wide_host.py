"""The host back end with large work-groups, as SYCL's CPU device has. So it runs the matrix atoms' software forms."""

from dataclasses import replace
from functools import cached_property

from anygemm_cpu.backend import HostBackend


class WideHost(HostBackend):
    @cached_property
    def _target(self):
        target = super()._target
        return replace(target, max_work_items=128) if target.kind == "cpu" else target
