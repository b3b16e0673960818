"""The host back end with one fault planted in it at a time, each through the hook that a vendor would use."""

from dataclasses import replace
from pathlib import Path

from anygemm.plugin import Atom, UniversalCpu
from anygemm_cpu.backend import HostBackend


class Faulty(HostBackend):
    def include_directories(self):
        return [Path(__file__).parent / self.name, *super().include_directories()]


class NoBarrier(Faulty):
    name = "no_barrier"


class Overriding(UniversalCpu):
    """Replaces the vector atom in one type, as a plug-in that has no records does."""

    headers = (*UniversalCpu.headers, "atoms.hpp")

    def __init__(self, dtype, cpp_type):
        self.replaces, self.cpp_type = ("vector", dtype), cpp_type

    def atom_type(self, config, problem):
        is_replaced = (config.atom, problem.a.dtype.name) == self.replaces
        return self.cpp_type if is_replaced else super().atom_type(config, problem)


class WithHalfPairs(UniversalCpu):
    cpp_type = "universal::VectorAtom<Config, HalfOfEachPair>"
    half = Atom("half", cpp_type, header="atoms.hpp", types=[("bf16", "bf16", "f32")], packing=2)
    atoms = (half, *UniversalCpu.plain_atoms)


class WrongAtom(Faulty):
    name = "faulty"  # its subclasses keep the name, and so share the kernels that have no fault
    mainloop = Overriding("f32", "WrongAtom<Config>")

    def mainloops(self, target):
        return [self.mainloop]


class WrongInBf16(WrongAtom):
    mainloop = Overriding("bf16", "WrongAtom<Config>")


class WrongRecord(WrongAtom):
    mainloop = WithHalfPairs()


class Overrun(WrongAtom):
    mainloop = Overriding("f32", "OverrunningAtom<Config>")


class WithoutDrain(WrongAtom):
    mainloop = Overriding("f32", "AtomWithoutDrain")


class Outdated(HostBackend):
    name = "outdated"
    interface = 0


class NoLibrary(HostBackend):
    name = "no_library"

    def native_library(self):
        return Path(__file__)


class Unproven(WrongAtom):
    """Its wrong atom claims to be the fastest, but has to prove itself."""

    mainloop = WithHalfPairs()
    mainloop.atoms = (replace(mainloop.half, features=["halves"], rate=999, proves_itself=True), *mainloop.plain_atoms)

    def find_devices(self):
        (device,) = super().find_devices()
        return [replace(device, target=replace(device.target, features=["halves"]))]
