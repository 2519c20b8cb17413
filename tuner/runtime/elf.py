"""Just enough of ELF to read a library's manifest before any of its code is loaded."""

from __future__ import annotations

import os
import struct
from typing import BinaryIO

MAGIC = b"\x7fELF"
_HEADER = struct.Struct("<4s36xQ10xHHH")  # the magic, and the place of the section table
_SECTION = struct.Struct("<I20xQQ")  # a section's name, offset and size


def section(file: BinaryIO, name: str) -> bytes | None:
    """None if there is none of that name. Raises ValueError if the file is no whole ELF file.

    The section table ends the file, so this also finds any truncation, which the dynamic loader
    would answer with a fatal signal.
    """
    file_bytes = os.fstat(file.fileno()).st_size

    def read(offset: int, size: int) -> bytes:
        if offset + size > file_bytes:
            raise ValueError("is cut short")
        return os.pread(file.fileno(), size, offset)

    if os.pread(file.fileno(), len(MAGIC), 0) != MAGIC:
        raise ValueError("is not a library of tensor-tuner's")
    _, table_offset, entry_bytes, count, names_index = _HEADER.unpack(read(0, _HEADER.size))
    if entry_bytes < _SECTION.size or names_index >= count:
        raise ValueError("has no table of its sections")
    table = read(table_offset, entry_bytes * count)
    sections = [_SECTION.unpack_from(table, index * entry_bytes) for index in range(count)]
    names = read(*sections[names_index][1:])
    for name_offset, offset, size in sections:
        if names.startswith(name.encode() + b"\0", name_offset):
            return read(offset, size)
    return None
