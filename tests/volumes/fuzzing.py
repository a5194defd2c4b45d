"""Damage valid files at random: each must be read or refused, within a cap on memory and time.

    python -m tests.volumes.fuzzing FOLDER CASES [SEED]

It is a process of its own because of the caps, and because a library may end it.
The last line that it prints names the file that it was reading.
"""

import gzip
import random
import re
import resource
import signal
import struct
import sys
import warnings
from collections import Counter
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
import SimpleITK

from medpriv.support.errors import MedprivError
from medpriv.volumes import formats

MORE_BYTES, CPU_SECONDS = 2**29, 5
NUMBERS = [0, -1, 1, 2, 4, 11, 255, 700, 32767, 2**31 - 1, -(2**31), 10**12, 10**30, 1e-40, 1e300]
WORDS = [*map(str, NUMBERS), "nan", "inf", "none", "", "()", "%s", "\0", "\xff", "x" * 600]
WORDS += ["x" * 40_000, "1 " * 5000]
LINES = [
    *("line skip: ?", "byte skip: ?", "data file: LIST ?", "data file: s%d.raw ? ? ?"),
    *("data file: ?", "data file: .", "space units: ? ? ?", "kinds: ? ? ?", "encoding: hex"),
    *("Segment?_Name:=?", "Segment0_Layer:=?", "Segment1_LabelValue:=?", "encoding: text"),
    *("HeaderSize = ?", "CompressedDataSize = ?", "ElementNumberOfChannels = ?", "NDims = ?"),
    *("BinaryData = False", "CompressedData = True", "ElementDataFile = ?", "Comment = ?"),
    *("ElementType = MET_STRING", "ElementType = MET_FLOAT_MATRIX", "ElementSize = ? ? ?"),
]


def valid_files(folder):
    values = np.arange(120, dtype=np.int16).reshape(6, 5, 4) % 3
    files = {
        "1.nii": nib.Nifti1Image(values, np.eye(4)).to_bytes(),
        "2.nii": nib.Nifti2Image(values.astype(float), np.eye(4)).to_bytes(),
    }
    header = {"space": "LPS", "space directions": np.eye(3), "space origin": np.ones(3)}
    for n in (0, 1):
        header |= {f"Segment{n}_Name": "ab"[n], f"Segment{n}_Layer": 0}
        header[f"Segment{n}_LabelValue"] = n + 1
    for encoding in ("raw", "gzip", "bzip2", "ascii"):
        nrrd.write(
            str(path := folder / f"{encoding}.nrrd"), values, header | {"encoding": encoding}
        )
        files[path.name] = re.sub(rb"(?m)^# .*\n", b"", path.read_bytes())  # It holds the time.
    for packed in (False, True):
        path = folder / f"{packed}.mha"
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(values), path, packed)
        files[path.name] = path.read_bytes()
    return files


def damaged(content, is_text, rng):
    at, way = rng.randrange(len(content) + 1), rng.randrange(8)
    if way == 0:
        return content[:at]
    if way == 1:
        return content[:at] + rng.randbytes(2) + content[at + rng.randrange(4) :]
    if not is_text:
        kind, number = rng.choice("hiqfd"), rng.choice(NUMBERS)
        size = struct.calcsize(kind)
        if kind in "fd":
            new = struct.pack(
                kind, rng.choice([min(number, 3e38) if kind == "f" else number, np.nan, np.inf])
            )
        else:
            new = (int(number) % 256**size).to_bytes(size, "little")
        at = rng.randrange(rng.choice([128, 540]) // size) * size
        return content[:at] + new + content[at + size :]
    lines = content.split(b"\n")
    at = rng.randrange(min(len(lines), 16))
    if way == 2:
        del lines[at]
    elif way < 5:
        line = re.sub(r"\?", lambda _: rng.choice(WORDS), rng.choice(LINES))
        lines.insert(at, line.encode("latin-1"))
    else:
        parts = re.split(rb"([\w.-]+)", lines[at])
        parts[rng.randrange(len(parts))] = rng.choice(WORDS).encode("latin-1")
        lines[at] = b"".join(parts)
    return b"\n".join(lines)


def outcome(path):
    try:
        formats.count_channels(path)
        values, grid = formats.read_volume(path)
        formats.file_hash(path)
        formats.read_named_segments(path)
    except MedprivError as error:
        assert str(error).startswith(f"{path}: ") and not isinstance(error.__cause__, MemoryError)
        return "refused"
    assert values.shape[:3] == grid.shape and values.ndim == 4 and values.dtype == np.float32
    assert np.isfinite(values).all() and np.isfinite(grid.affine).all()
    return "read"


def main(folder, cases, seed=0):
    folder, counts = Path(folder), Counter()
    files = valid_files(folder)
    warnings.simplefilter("error", RuntimeWarning)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + MORE_BYTES,) * 2)
    for case in range(int(cases)):
        rng = random.Random(f"{seed} {case}")
        name, content = rng.choice(sorted(files.items()))
        for _ in range(rng.randint(1, 3)):
            content = damaged(content, not name.endswith(".nii"), rng)
        if name.endswith(".nii") and rng.random() < 0.3:
            name, content = f"{name}.gz", gzip.compress(content, mtime=0)
            content = rng.choice([content, damaged(content, False, rng)])
        (path := folder / name).write_bytes(content)
        print(case, path, flush=True)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # It ends even a loop in a C library.
        counts[outcome(path)] += 1
    print(counts["read"], counts["refused"])


if __name__ == "__main__":
    main(*sys.argv[1:])
