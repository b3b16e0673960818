"""The host back end under another name, with this package's headers and mainloops."""

from pathlib import Path

from anygemm import Target
from anygemm.plugin import Mainloop, include_directory
from anygemm_cpu.backend import HostBackend

from .mainloops import PairsCpu, PairsGpu


class PairsBackend(HostBackend):
    name = "pairs"
    priority = -2  # below the host back end, so that host arrays come here only with backend="pairs"

    def include_directories(self) -> list[Path]:
        return [include_directory("anygemm_pairs"), *super().include_directories()]

    def mainloops(self, target: Target) -> list[Mainloop]:
        return [PairsCpu() if target.vector_bytes else PairsGpu()]
