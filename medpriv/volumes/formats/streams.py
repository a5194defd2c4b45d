"""Reading no more of a file than its header declares, whatever the file unpacks to."""

import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, BinaryIO

from medpriv.support.errors import MedprivError

TOO_MUCH = "it holds far more data than its header describes"
_HEADER_BYTES = 2**22
_PACKED_BYTES = 2**13  # These unpack to 8 MB at most.


def header_lines(file: BinaryIO) -> Iterator[bytes]:
    while line := file.readline(_HEADER_BYTES):
        if file.tell() >= _HEADER_BYTES:
            raise MedprivError("its header does not end within 4 MB")
        yield line


def pieces_of(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, 2**20), b"")


def inflated(file: BinaryIO) -> Iterator[bytes]:
    """Unpack a zlib stream or a row of gzip streams. Reaching the end tests the checksum."""
    while True:
        stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
        while not stream.eof:
            if not (packed := file.read(_PACKED_BYTES)):
                raise EOFError
            try:
                yield stream.decompress(packed)
            except zlib.error as error:
                raise MedprivError(f"the file is corrupt ({error}). Copy it again") from error
        end = file.seek(file.tell() - len(stream.unused_data))
        if file.read(2) != b"\x1f\x8b":
            return
        file.seek(end)


def gathered(pieces: Iterable[bytes], least: int, most: int) -> bytearray:
    """Join the pieces as they come, so that a header with a false size reserves no memory."""
    content = bytearray()
    for piece in pieces:
        content += piece
        if len(content) > most:
            raise MedprivError(TOO_MUCH)
    if len(content) < least:
        raise EOFError
    return content
