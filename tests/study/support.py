"""Studies of a few named people, as small as a study can be, in the current folder."""

import zlib
from pathlib import Path

import nibabel as nib
import numpy as np
import yaml

from tests.helpers import medpriv, read_statement, write_rows

SHAPE = (16, 16, 3)
_TRAINING = {"network": {"patch": [16, 16], "channels": [2, 4]}, "training": {"steps": 1}}


def scan_of(person):
    """Return a person's own scan, and the mask of its bright, irregular lesion."""
    rng = np.random.default_rng(zlib.crc32(person.encode()))
    centre = [*rng.uniform(6, 10, 2), 1]
    distance = np.linalg.norm(np.moveaxis(np.indices(SHAPE), 0, -1) - centre, axis=-1)
    mask = distance < rng.uniform(3, 4.5, SHAPE)
    return np.float32(rng.normal(100, 8, SHAPE) + 120 * mask), np.uint8(mask)


def save(path, values, affine=None):
    nib.Nifti1Image(values, np.eye(4) if affine is None else affine).to_filename(path)
    return str(Path(path).absolute())


def rows(people, split="train", site="North", ids=None):
    """Return a row for each person in a string of names. Their IDs are those, unless given."""
    found = []
    for person, patient in zip(people.split(), (ids or people).split(), strict=True):
        image, mask = map(save, (f"{person}.nii.gz", f"{person}.mask.nii.gz"), scan_of(person))
        own = {"image": image, "mask": "" if split == "public" else mask}
        found.append({"patient": patient, "site": site, "split": split, **own})
    return found


def write_config(name, cases, method="dpsgd"):
    """It says nothing of privacy."""
    data = {"cases": str(write_rows(Path(f"{name}.csv"), cases).absolute()), "channels": ["t1"]}
    config = {"method": method, "data": data, "model": _TRAINING, "teachers": _TRAINING}
    config |= {"dpsgd": {"schedule": "constant", "sampling_rate": 1}, "runtime": {"workers": 1}}
    config |= {"federated": {"sampling_rate": 1}, "codec": {"kind": "lowpass", "grid": [8, 8, 3]}}
    (path := Path(f"{name}.yaml").absolute()).write_text(yaml.safe_dump(config))
    return path


def study(name, cases, *options, method="dpsgd"):
    config = write_config(name, cases, method)
    return medpriv("train", "--config", config, "--output", name, *options)


def stated(name):
    return read_statement(Path(name))["epsilon"]
