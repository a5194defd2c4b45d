"""What SEG and RTSTRUCT have in common: a model's mask, who drew it, and how it is saved."""

import colorsys
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR

from medpriv.support.files import write_atomically
from medpriv.volumes.geometry import Array

MAKER = "medpriv"
#: High, so that viewers list it after the scanner's own series.
SERIES_NUMBER = 9001
_LONGEST_NAME = 64


@dataclass(frozen=True)
class Drawing:
    """A mask on its series' grid, and the model that drew it."""

    #: 0 is the background, and 1 the first of ``classes``.
    labels: Array
    classes: Sequence[str]
    model_hash: str
    #: If the classes overlap, each one's labels.
    regions: Sequence[Sequence[int]] = ()

    def mask(self, number: int) -> Array:
        return np.isin(self.labels, self.regions[number - 1] if self.regions else number)

    @property
    def model_name(self) -> str:
        return f"{MAKER} model {self.model_hash[:12]}"

    @property
    def description(self) -> str:
        return f"Automatic outlines, {self.model_name}"

    @property
    def provenance(self) -> str:
        return f"Drawn by an algorithm, and not reviewed. {MAKER} model sha256:{self.model_hash}"

    def numbered_names(self) -> list[tuple[int, str]]:
        """Return each class's number and name. In DICOM a backslash would split a name in two."""
        names = (name.replace("\\", "/")[:_LONGEST_NAME] for name in self.classes)
        return list(enumerate(names, 1))


def colour(number: int) -> list[int]:
    """Return red, green and blue up to 255. Neighbouring classes get very different hues."""
    return [round(255 * part) for part in colorsys.hsv_to_rgb((number - 1) * 0.382 % 1, 0.8, 1)]


def save(path: Path, dataset: Dataset, *, prefer_latin: bool = False) -> None:
    """Write text as UTF-8, or with ``prefer_latin`` as Latin-1 where that has every letter."""
    # This also decodes what was copied from the series, while its character set is still known.
    texts = [str(each.value) for each in dataset.iterall() if each.VR in CUSTOMIZABLE_CHARSET_VR]
    is_latin = prefer_latin and all(ord(letter) < 256 for text in texts for letter in text)
    dataset.SpecificCharacterSet = "ISO_IR 100" if is_latin else "ISO_IR 192"
    content = io.BytesIO()
    dataset.save_as(content, enforce_file_format=True)
    write_atomically(path, content.getvalue())
