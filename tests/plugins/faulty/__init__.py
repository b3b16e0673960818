"""The host back end with one fault planted in it at a time, each through the hook that a vendor would use."""

from pathlib import Path

from anygemm.plugin import UniversalCpu
from anygemm_cpu.backend import HostBackend


class Faulty(HostBackend):
    def include_directories(self):
        return [Path(__file__).parent / self.name, *super().include_directories()]


class NoBarrier(Faulty):
    name = "no_barrier"


class WithAtom(UniversalCpu):
    headers = ("atom.hpp",)

    def atom_type(self, config, problem):
        return "FaultyAtom<Config>"


class WrongAtom(Faulty):
    name = "wrong_atom"

    def mainloops(self, target):
        return [WithAtom()]


class Overrun(WrongAtom):
    name = "overrun"


class Outdated(HostBackend):
    name = "outdated"
    interface = 0


class NoLibrary(HostBackend):
    name = "no_library"

    def native_library(self):
        return Path(__file__)
