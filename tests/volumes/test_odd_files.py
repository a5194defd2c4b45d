"""Rare but valid ways to store a scan, and files that would take all the time or memory."""

import bz2
import gzip
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import SimpleITK

from medpriv import MedprivError
from medpriv.volumes.formats import file_hash, passed_over, read_volume

VALUES = np.random.default_rng(0).integers(-900, 900, (7, 6, 4), dtype="<i2")
RAW = VALUES.tobytes("F")
SLICES = [pixels.tobytes() for pixels in VALUES.T]
AFFINE = [[-2, 0, 0, -8], [0, -3, 0, -12], [0, 0, 4, 16], [0, 0, 0, 1]]
NRRD = """NRRD0005
type: short
dimension: 3
space: left-posterior-superior
sizes: 7 6 4
space directions: (2,0,0) (0,3,0) (0,0,4)
space origin: (8,12,16)
endian: little
encoding: raw
"""
GZIP, BZIP2 = NRRD.replace("raw", "gzip"), NRRD.replace("raw", "bzip2")
META = """NDims = 3
TransformMatrix = 1 0 0 0 1 0 0 0 1
Offset = 8 12 16
ElementSpacing = 2 3 4
DimSize = 7 6 4
ElementType = MET_SHORT
CompressedData = True
ElementDataFile = LOCAL"""
TEXT = ", ".join(map(str, VALUES.ravel("F"))).encode()
# Each is a header and its data. Several files hold what is given as a dictionary.
VALID = {
    "spaces in vectors": (NRRD.replace(",", ", "), RAW),
    "capitals in values": (NRRD.replace("raw", "RAW").replace("short", "SHORT"), RAW),
    "capitals in one field": (NRRD.replace("space origin", "Space Origin"), RAW),
    "capitals throughout": (NRRD.upper(), RAW),
    "words in the space": (NRRD.replace("-", " "), RAW),
    "keys named as fields": (NRRD + "type:=FLAIR\nspace origin:=(0,0,0)\nline skip:=9\n", RAW),
    "colons in keys": (NRRD + "DICOM:Modality:=MR\nDICOM:EchoTime:=90\n", RAW),
    "hex": (NRRD.replace("raw", "hex"), RAW.hex("\n", 35).encode()),
    "text": (NRRD.replace("raw", "Text"), TEXT),
    "big endian": (NRRD.replace("little", "BIG"), VALUES.byteswap().tobytes("F")),
    "skips": (NRRD + "lineskip: 2\nByte Skip: 3\n", b"a\nb\nccc" + RAW),
    "at the end": (NRRD + "byte skip: -1\n", bytes(5000) + RAW),
    "skip in gzip": (GZIP + "byte skip: 352\n", gzip.compress(bytes(352) + RAW)),
    "at the end of gzip": (GZIP + "byte skip: -1\n", gzip.compress(bytes(5000) + RAW)),
    "gzip in parts": (GZIP, b"".join(map(gzip.compress, SLICES)) + b"\n"),
    "bzip2": (BZIP2, bz2.compress(RAW)),
    "bytes after the data": (NRRD + "data file: all.raw\n", {"all.raw": RAW + bytes(16)}),
    "listed files": (
        NRRD + "data file: LIST\nd\nc\nb\na\n",
        dict(zip("dcba", SLICES, strict=True)),
    ),
    "listed slabs": (NRRD + "datafile: LIST 3\na\nb\n", {"a": RAW[:168], "b": RAW[168:]}),
    "numbered files": (
        GZIP + "data file: s%02d.gz 10 4 -2\n",
        {f"s{10 - 2 * n:02}.gz": gzip.compress(pixels) for n, pixels in enumerate(SLICES)},
    ),
}
NOT_IN_ITK = {"bzip2", "gzip in parts"}


def write(folder, header, data):
    is_detached = isinstance(data, dict)
    for name, content in data.items() if is_detached else ():
        (folder / name).write_bytes(content)
    path = folder / (
        "scan.mha" if "NDims" in header else "scan.nhdr" if is_detached else "scan.nrrd"
    )
    path.write_bytes(header.encode() + (b"" if is_detached else b"\n" + data))
    return path


@pytest.mark.parametrize("form", VALID)
def test_a_valid_nrrd_is_read_as_itk_reads_it(tmp_path, form):
    values, grid = read_volume(path := write(tmp_path, *VALID[form]))
    assert np.array_equal(values, VALUES[..., None]) and np.array_equal(grid.affine, AFFINE)
    assert bool(grid.notes) == (form == "bytes after the data") and passed_over(tmp_path) == []
    if form not in NOT_IN_ITK:
        image = SimpleITK.ReadImage(path)
        assert np.array_equal(SimpleITK.GetArrayFromImage(image).T, VALUES)
        assert image.GetOrigin() == (8, 12, 16)


def test_a_nrrd_in_space_and_time(tmp_path):
    header = NRRD.replace("superior", "superior-time").replace(": 3", ": 4").replace("6 4", "6 4 2")
    header = header.replace(")", ",0)").replace("4,0)", "4,0) (0,0,0,40)")
    values, grid = read_volume(write(tmp_path, header, RAW + (-VALUES).tobytes("F")))
    assert np.array_equal(values, np.stack([VALUES, -VALUES], 3))
    assert np.array_equal(grid.affine, AFFINE)


def test_every_listed_file_is_hashed(tmp_path):
    before = file_hash(path := write(tmp_path, *VALID["listed files"]))
    (tmp_path / "b").write_bytes(SLICES[0][::-1])
    assert file_hash(path) != before


@pytest.mark.parametrize("first", ["", "CompressedDataSize = 9\n", "ElementByteOrderMSB = True\n"])
def test_a_compressed_metaimage_needs_no_stated_size(tmp_path, first):
    data = (VALUES.byteswap() if "MSB" in first else VALUES).tobytes("F")
    header = META.replace("Offset", f"{first}Offset")
    values, grid = read_volume(write(tmp_path, header, zlib.compress(data)))
    assert np.array_equal(values, VALUES[..., None]) and np.array_equal(grid.affine, AFFINE)


def test_a_metaimage_as_text(tmp_path):
    header = META.replace("CompressedData = True", "BinaryData = False")
    values, _ = read_volume(write(tmp_path, header, TEXT.replace(b",", b"") + b"\n"))
    assert np.array_equal(values, VALUES[..., None])


def bomb(compress):
    """The voxels, and then 4 GB of zeros."""
    return compress(RAW) + compress(bytes(2**22)) * 1000


def flipped(content):
    return content[:-5] + bytes([content[-5] ^ 1]) + content[-4:]


HUGE = "7 6 4", "800 800 800"
FAULTY = {
    "huge line skip": (NRRD + f"line skip: {10**12}\n", lambda: RAW, "line skip"),
    "long line skip": (NRRD + "line skip: 900\n", lambda: RAW, "line skip"),
    "huge byte skip": (NRRD + f"byte skip: {10**30}\n", lambda: RAW, "byte skip"),
    "huge skip in gzip": (
        GZIP + f"byte skip: {10**12}\n",
        lambda: bomb(gzip.compress),
        "byte skip",
    ),
    "gzip bomb": (GZIP, lambda: bomb(gzip.compress), "more data"),
    "bomb before the end": (GZIP + "byte skip: -1\n", lambda: bomb(gzip.compress), "more data"),
    "bzip2 bomb": (BZIP2, lambda: bomb(bz2.compress), "more data"),
    "too small a type": (NRRD, lambda: RAW * 8, "more data"),
    "false checksum": (GZIP, lambda: flipped(gzip.compress(RAW)), "corrupt"),
    "damaged bzip2": (BZIP2, lambda: flipped(bz2.compress(RAW)), "corrupt"),
    "false sizes": (GZIP.replace(*HUGE), lambda: gzip.compress(RAW), "truncated"),
    "endless files": (NRRD + f"data file: s%d 0 {10**30} 1\n", dict, "data files"),
    "too few files": (NRRD + "data file: LIST\na\nb\n", dict, "data files"),
    "endless header": (NRRD + "#", lambda: b"#" * 2**23, "4 MB"),
    "MetaImage bomb": (META, lambda: bomb(gzip.compress), "more data"),
    "MetaImage's checksum": (META, lambda: zlib.compress(RAW)[:-1] + b"?", "corrupt"),
    "MetaImage's false sizes": (META.replace(*HUGE), lambda: zlib.compress(RAW), "truncated"),
    "too short a text": (
        META.replace("CompressedData = True", "BinaryData = False"),
        lambda: b"100 " * 160,
        "truncated",
    ),
    "raw false sizes": (META.replace(*HUGE).replace("True", "False"), lambda: RAW, "truncated"),
}


@pytest.mark.parametrize("fault", FAULTY)
def test_a_faulty_file_is_refused_in_little_memory(tmp_path, fault):
    header, data, cause = FAULTY[fault]
    path = write(tmp_path, header, data())
    tracemalloc.start()
    try:
        with pytest.raises(MedprivError, match=rf"scan\.\w+: .*{cause}"):
            read_volume(path)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(sys.platform != "linux", reason="The cap on memory needs Linux")
def test_files_damaged_at_random_are_read_or_refused(tmp_path):
    command = [sys.executable, "-m", "tests.volumes.fuzzing", tmp_path, "1000"]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=root)
    assert done.returncode == 0, done.stdout[-200:] + done.stderr[-2000:]
    read, refused = map(int, done.stdout.split()[-2:])
    assert min(read, refused) > 100 and read + refused == 1000
