"""The Python half: one device, and a compiler.

CXX names the compiler, and ANYGEMM_HOST_FLAGS adds to its flags. ANYGEMM_HOST_WORK_ITEMS=64 makes the device pose as
a GPU with a thread for each work-item, which is slow, but lets a thread sanitizer see the kernels that GPUs run.
"""

import os
import platform
import shlex
import subprocess
import tempfile
import zlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from anygemm import BackendError, Target
from anygemm.plugin import Backend, Device, processor_cores, processor_features, widest_vector_bytes

_ARM_EXTENSIONS = {"asimddp": "+dotprod", "i8mm": "+i8mm", "bf16": "+bf16"}


def _machine_flags() -> str:
    """What lets the compiler use the processor's features, and no others."""
    if platform.machine() == "x86_64":
        cap = {64: "", 32: "-mno-avx512f", 16: "-mno-avx"}[widest_vector_bytes()]
        # Without the parameter, g++ leaves some sums unfused on AMD's cores, and so with other bits.
        return f"-march=native {cap} --param=avoid-fma-max-bits=0"
    if platform.machine() == "aarch64":
        extensions = "".join(text for name, text in _ARM_EXTENSIONS.items() if name in processor_features())
        return f"-march=armv8.2-a{extensions}" if extensions else "-march=armv8-a"
    return "-mcpu=native"


def _work_items() -> int:
    """The work-items of a group: 1, unless the device is told to pose as a GPU."""
    text = os.environ.get("ANYGEMM_HOST_WORK_ITEMS", "").strip() or "1"
    if not text.isdecimal():
        raise BackendError(f"ANYGEMM_HOST_WORK_ITEMS must be a whole number, such as 64, not {text!r}")
    return int(text)


class HostBackend(Backend):
    interface = 1
    name = "host"
    package = "anygemm_cpu"
    priority = -1
    stoppable = True
    compiles_in_parallel = True
    survives_fork = True

    def find_devices(self) -> list[Device]:
        # Back ends that share DLPack's type for extensions need numbers of their own.
        memory = (self.memory_type, zlib.crc32(self.name.encode()) >> 1)
        return [Device(self, 0, self._target.name, self._target, memory, token=0, reads_host_memory=True)]

    def compile(self, source: str, target: Target, device: Device | None) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            self._run_compiler(source, "-shared", "-o", f"{folder}/kernel.so")
            return Path(folder, "kernel.so").read_bytes()

    def compiler_identity(self, target: Target, device: Device | None) -> str:
        return repr((self._command, self._macros))

    @cached_property
    def _target(self) -> Target:
        vector_bytes = 64 if "__AVX512F__" in self._macros else 32 if "__AVX2__" in self._macros else 16
        cpu = Target(
            f"{platform.machine()} threads",
            backend=self.name,
            kind="cpu",
            compute_units=processor_cores(),
            max_work_items=1,
            vector_bytes=vector_bytes,
            memory_bytes=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
            atomic_adds=("f32", "f64", "int32"),
            clock_hz=3e9,
            bandwidth=min(2e11, 2e10 * processor_cores()),
            features=processor_features(),
        )
        items = _work_items()
        return replace(cpu, kind="gpu", compute_units=1, max_work_items=items, vector_bytes=0) if items > 1 else cpu

    @cached_property
    def _command(self) -> list[str]:
        flags = f"-x c++ -std=c++20 -O2 {_machine_flags()} -ffp-contract=fast -fno-strict-aliasing -fno-math-errno"
        flags += " -fPIC -pthread -w"
        return shlex.split(f"{os.environ.get('CXX') or 'c++'} {flags} {os.environ.get('ANYGEMM_HOST_FLAGS', '')}")

    @cached_property
    def _macros(self) -> str:
        """They spell out the compiler's version and the processor's features."""
        return "\n".join(sorted(self._run_compiler("", "-dM", "-E").splitlines()))

    def _run_compiler(self, source: str, *options: str) -> str:
        command = [*self._command, *(f"-I{each}" for each in self.include_directories()), *options, "-"]
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}  # a sanitizer's
        try:
            done = subprocess.run(command, input=source, capture_output=True, text=True, env=environment)
        except OSError as error:
            raise BackendError(f"{command[0]} cannot be run ({error}); install g++ 12 or later, or set CXX") from None
        if done.returncode:
            raise BackendError(f"{command[0]} failed; it must be g++ 12 or later, or a recent clang++:\n{done.stderr}")
        return done.stdout
