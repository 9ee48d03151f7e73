"""Digests that tell a checkpoint's files from others, at the cost of a few reads each."""

import hashlib
import json
import os
import zipfile
from typing import BinaryIO

_SAMPLE_BYTES = 4096
_MOST_HEADER_BYTES = 16 << 20


def digest_of(content: object) -> str:
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:16]


def zip_digest(file: str) -> str:
    """Of the members' checksums, if it is a complete zip file that has them, as torch.save writes. Else empty."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = [(one.filename, one.CRC) for one in archive.infolist()]
    except (zipfile.BadZipFile, NotImplementedError):
        return ""
    return digest_of(members) if any(checksum for _, checksum in members) else ""  # torch can leave them out


def is_cut_short(file: str) -> bool:
    """Whether it begins as torch.save's files do, and does not end so."""
    if not os.path.isfile(file):
        return False
    try:
        with open(file, "rb") as stream:
            return stream.read(4) == b"PK\x03\x04" and not zipfile.is_zipfile(stream)
    except OSError:
        return False


def sampled_digest(file: str, samples: int) -> str:
    """Of its size, both its ends, and evenly spread pieces between them, which cover a small file whole."""
    with open(file, "rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        last = max(0, size - _SAMPLE_BYTES)
        count = min(samples, size // _SAMPLE_BYTES + 1)
        places = {last * number // count for number in range(count + 1)}
        digest = hashlib.sha256(b"%d" % size)
        for place in sorted(places.union(_tensors_in(stream, size))):
            stream.seek(place)
            digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _tensors_in(stream: BinaryIO, size: int) -> list[int]:
    """Where a safetensors file's tensors begin. If most of a model is frozen, even pieces miss the few that change."""
    length = int.from_bytes(stream.read(8), "little")
    if length > min(size, _MOST_HEADER_BYTES):
        return []
    try:
        tensors = json.loads(stream.read(length))
        starts = [int(one["data_offsets"][0]) for name, one in tensors.items() if name != "__metadata__"]
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError):
        return []
    return [8 + length + start for start in starts if 0 <= start < size]
