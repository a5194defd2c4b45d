"""Decoding 12-bit JPEG with GDCM. pydicom's only decoder for it is under the GPL."""

import struct

import gdcm
import numpy as np
from pydicom import Dataset
from pydicom.encaps import generate_frames

from medpriv.volumes.geometry import Array

_BITS, _END_OF_IMAGE = 12, b"\xff\xd9"


def decode_12_bits(dataset: Dataset) -> Array:
    count = int(dataset.get("NumberOfFrames") or 1)
    streams = generate_frames(dataset.PixelData, number_of_frames=count)
    values = np.stack([_frame(stream, dataset.Rows, dataset.Columns) for stream in streams])
    spare = 16 - min(dataset.BitsStored, _BITS)
    return (values << spare).view(np.int16) >> spare if dataset.PixelRepresentation else values


def _frame(stream: bytes, rows: int, columns: int) -> Array:
    # GDCM trusts the size that it is told, and would fill a truncated image with grey.
    size = struct.pack(">BHHB", _BITS, rows, columns, 1)
    if size not in stream or _END_OF_IMAGE not in stream[-8:]:
        raise ValueError("the JPEG is truncated, or is not what its header describes")
    fragment, fragments = gdcm.Fragment(), gdcm.SequenceOfFragments.New()
    fragment.SetByteStringValue(stream)
    fragments.AddFragment(fragment)
    pixels = gdcm.DataElement(gdcm.Tag(0x7FE0, 0x0010))
    pixels.SetValue(fragments.__ref__())
    image, grey = gdcm.Image(), gdcm.PhotometricInterpretation.MONOCHROME2
    image.SetNumberOfDimensions(2)
    image.SetDimensions((columns, rows, 1))
    image.SetDataElement(pixels)
    image.SetPhotometricInterpretation(gdcm.PhotometricInterpretation(grey))
    image.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGExtendedProcess2_4))
    # Told of 16 allocated bits, it tries another decoder first, which prints its failure.
    image.SetPixelFormat(gdcm.PixelFormat(1, _BITS, _BITS, _BITS - 1, 0))
    if (text := image.GetBuffer()) is None:
        raise ValueError("the JPEG is damaged")
    return np.frombuffer(text.encode("utf-8", "surrogateescape"), np.uint16)
