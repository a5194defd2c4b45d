"""Private prototypes of a cohort's lesion shapes.

python examples/lesion_prototypes.py runs/demo/private/phantoms/cases.csv shapes.ledger
"""

import sys
from pathlib import Path

import nibabel as nib
import numpy as np

from medpriv import masks_by_patient, private_kmeans

TYPICAL_MM, BOUND_MM = 40, 60


def shape_code(mask: Path) -> np.ndarray:
    """The lesion's width, depth and height in mm, less a textbook size."""
    image = nib.load(mask)
    points = nib.affines.apply_affine(image.affine, np.argwhere(image.get_fdata()))
    return (np.sqrt(20) * points.std(0) if len(points) else np.zeros(3)) - TYPICAL_MM


one_per_patient = [
    np.mean([*map(shape_code, masks)], axis=0) for masks in masks_by_patient(sys.argv[1])
]
small_and_large = [[-10, -10, -10], [10, 10, 10]]
found = private_kmeans(
    one_per_patient, small_and_large, epsilon=4, bound=BOUND_MM, iterations=2, ledger=sys.argv[2]
)
for centre, size in zip((found.centres + TYPICAL_MM).clip(min=0), found.sizes, strict=True):
    print(f"About {size:.0f} patients: {' x '.join(f'{mm:.0f}' for mm in centre)} mm")
print(f"This ledger has now spent epsilon {found.statement['epsilon']:g}.")
