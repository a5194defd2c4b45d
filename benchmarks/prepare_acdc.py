"""Turn the ACDC challenge's training folder into a cohort like the benchmarks'.

    python benchmarks/prepare_acdc.py ACDC/database/training data/acdc

Each patient gives two volumes: end diastole and end systole. They are cropped about the image's
centre, not about the heart. The patients, splits and sites are the measured cohort's. All come from
one hospital, so the sites are nominal, and so is the affine, as in that cohort. The grey values
may differ a little. This script has been tried only on generated files in that layout.

Credit: Bernard et al., IEEE Transactions on Medical Imaging 37(11), 2018, the ACDC challenge, which
asks for this citation. Its own terms apply to the download.
"""

import re
from pathlib import Path

import nibabel as nib
import numpy as np
from prepare_shared import read_options, write_manifest, write_scan

SIDE, WIDEST, PIXEL_MM = 176, 300, 1.5
MOST_THICK_SLICES = 13


def split_of(number: int) -> str | None:
    """Each diagnosis has twenty patients in a row, so this spreads them evenly over the splits."""
    # In the copy that was measured, patient 76 had the scans of patient 74.
    if number % 20 in (5, 12) or number == 76:
        return None
    return "public" if number % 10 == 0 else "test" if number % 20 in (2, 9, 16) else "train"


def frames_of(folder: Path) -> list[str]:
    """Return the names of the two volumes that have a mask."""
    info = folder / "Info.cfg"
    numbers = re.findall(r"^E[DS]: *(\d+)", info.read_text() if info.is_file() else "", re.M)
    if len(numbers) != 2:
        raise SystemExit(f"{info} does not name the frames ED and ES. Unpack the download again.")
    return [f"{folder.name}_frame{int(number):02}" for number in numbers]


def read(path: Path) -> np.ndarray:
    if not path.is_file():
        raise SystemExit(f"{path} is missing. Unpack the download again.")
    return np.asarray(nib.load(path).dataobj)


def blocks(volume: np.ndarray) -> np.ndarray:
    """Gather each square of four pixels along a new last axis."""
    x, y = (length // 2 * 2 for length in volume.shape[:2])
    return np.stack([volume[i:x:2, j:y:2] for i in (0, 1) for j in (0, 1)], -1)


def centred(volume: np.ndarray) -> np.ndarray:
    """Crop to the middle square, and pad a smaller scan with zeros."""
    padded = np.pad(volume, [(SIDE, SIDE), (SIDE, SIDE), (0, 0)])
    x, y = ((length - SIDE) // 2 for length in padded.shape[:2])
    return padded[x : x + SIDE, y : y + SIDE]


def reduced(image: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if max(image.shape[:2]) > WIDEST:
        image = blocks(image).mean(-1)
        mask = np.stack([(blocks(mask) == label).sum(-1) for label in range(4)]).argmax(0)
    greys = (255 * np.float32(image) / max(np.percentile(image, 99.5), 1)).clip(0, 255)
    return centred(np.uint8(greys.round())), centred(mask)


def main() -> None:
    options, rows = read_options(__doc__, "the folder that holds patient001 to patient100"), []
    folders = sorted(options.source.glob("patient[0-9][0-9][0-9]"))
    if not (folders := [folder for folder in folders if int(folder.name[-3:]) <= 100]):
        raise SystemExit(f"{options.source} holds no patient001. Name the training folder.")
    for folder in folders:
        if split := split_of(number := int(folder.name[-3:])):
            site = "ABCD"[(number + number // 20) % 4]
            for name in frames_of(folder):
                image, mask = reduced(*(read(folder / f"{name}{e}.nii.gz") for e in ("", "_gt")))
                steps = [PIXEL_MM, PIXEL_MM, 10.0 if mask.shape[2] <= MOST_THICK_SLICES else 5.0]
                files = write_scan(options.output, name, image, mask, steps)
                rows.append([f"P{number:03}", site, split, *files])
    write_manifest(options.output, rows)


if __name__ == "__main__":
    main()
