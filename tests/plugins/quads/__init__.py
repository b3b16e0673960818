"""The example plug-in with another atom, which takes quads of two different types."""

from anygemm_pairs.backend import PairsBackend

from anygemm.plugin import Atom, include_directory


class QuadsBackend(PairsBackend):
    name = "quads"

    def include_directories(self):
        return [include_directory("quads"), *super().include_directories()]

    def mainloops(self, target):
        (mainloop,) = super().mainloops(target)
        cpp_type = mainloop.atoms[0].cpp_type.replace("DotPairs", "DotQuads")
        quads = Atom("quads", cpp_type, header="quads.hpp", types=[("uint8", "int8", "int32")], packing=4)
        mainloop.atoms = (quads, *mainloop.plain_atoms)
        return [mainloop]
