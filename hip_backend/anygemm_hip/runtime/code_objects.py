"""Reads compiled kernels with ROCm's code object manager, which is also the compiler behind hipRTC."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import cache

from anygemm import BackendError

from . import libraries

_ISA_PREFIX = "amdgcn-amd-amdhsa--"
_EXECUTABLE = 8  # amd_comgr_data_kind_t
_SIZE, _VALUE = 3, 5  # amd_comgr_symbol_info_t
_NOTES = ("vgpr_count", "sgpr_count", "vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size")

_Reader = ctypes.CFUNCTYPE(c_uint64, c_uint64, c_void_p, c_uint64, c_void_p)
_Printer = ctypes.CFUNCTYPE(None, ctypes.c_char_p, c_void_p)
_Annotator = ctypes.CFUNCTYPE(None, c_uint64, c_void_p)


def _call(name: str, *arguments: object) -> None:
    if status := getattr(libraries.load("amd_comgr"), f"amd_comgr_{name}")(*arguments):
        raise BackendError(f"amd_comgr_{name} reported error {status}")


def _word(name: str, *arguments: object) -> c_uint64:
    """Calls a function whose last argument receives a handle or a number."""
    _call(name, *arguments, byref(word := c_uint64()))
    return word


@cache
def architectures() -> tuple[str, ...]:
    """Those that this ROCm compiles for."""
    addresses = (_word("get_isa_name", c_size_t(index)) for index in range(_word("get_isa_count").value))
    return tuple(ctypes.string_at(each.value).decode().removeprefix(_ISA_PREFIX) for each in addresses)


def listing(code_object: bytes, architecture: str) -> str:
    """The kernel's registers and spills, as comments, and then its instructions."""
    with ExitStack() as cleanup:
        data = _word("create_data", _EXECUTABLE)
        cleanup.callback(_call, "release_data", data)
        _call("set_data", data, c_size_t(len(code_object)), code_object)
        notes = [f"; {name}: {value}" for name, value in _notes(data, cleanup)]

        symbol, start = _word("symbol_lookup", data, b"anygemm_kernel"), c_uint64()
        address, size = (_word("symbol_get_info", symbol, fact) for fact in (_VALUE, _SIZE))
        unused = byref(c_uint64()), byref(ctypes.c_bool())
        _call("map_elf_virtual_address_to_code_object_offset", data, address, byref(start), *unused)
    instructions = _instructions(code_object[start.value : start.value + size.value], architecture)
    return "\n".join([f"; architecture: {architecture}", *notes, "anygemm_kernel:", *instructions, ""])


def _notes(data: c_uint64, cleanup: ExitStack) -> Iterator[tuple[str, str]]:
    def node(name: str, *arguments: object) -> c_uint64:
        found = _word(name, *arguments)
        cleanup.callback(_call, "destroy_metadata", found)
        return found

    kernels = node("metadata_lookup", node("get_data_metadata", data), b"amdhsa.kernels")
    kernel = node("index_list_metadata", kernels, c_size_t(0))
    for name in _NOTES:
        note, size = node("metadata_lookup", kernel, f".{name}".encode()), c_size_t()
        _call("get_metadata_string", note, byref(size), None)
        _call("get_metadata_string", note, byref(size), text := ctypes.create_string_buffer(size.value))
        yield name, text.value.decode()


def _instructions(code: bytes, architecture: str) -> list[str]:
    def read(start: int, destination: int, size: int, _: object) -> int:
        part = code[start : start + size]
        ctypes.memmove(destination, part, len(part))
        return len(part)

    lines: list[str] = []
    callbacks = _Reader(read), _Printer(lambda text, _: lines.append(text.decode())), _Annotator(lambda *_: None)
    disassembler = _word("create_disassembly_info", (_ISA_PREFIX + architecture).encode(), *callbacks)
    try:
        position = 0
        while position < len(code):
            position += _word("disassemble_instruction", disassembler, c_uint64(position), None).value
    finally:
        _call("destroy_disassembly_info", disassembler)
    return lines
