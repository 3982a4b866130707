"""A checkpoint's checksum. safetensors notices a file that is cut short, but not changed bytes."""

import zlib
from collections.abc import Mapping


def compute_checksum(header: Mapping[str, str], tensors: Mapping[str, memoryview]) -> str:
    crc = zlib.crc32((header.get("about", "") + header.get("state", "")).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name], crc)
    return f"{crc:08x}"
