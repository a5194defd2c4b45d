"""From the numbers in mask files to classes 1, 2, 3, and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from medpriv._errors import MedprivError
from medpriv.volumes.geometry import Array

HIGHEST_VALUE = 2**16 - 1


@dataclass(frozen=True)
class LabelMap:
    #: The numbers that stand for each class, background first. Its first number is written.
    values: Sequence[Sequence[int]]

    @classmethod
    def counting(cls, classes: int) -> Self:
        return cls([(value,) for value in range(classes + 1)])

    def to_classes(self, numbers: Array) -> Array:
        table = np.full(HIGHEST_VALUE + 1, -1, np.int16)
        for index, values in enumerate(self.values):
            table[list(values)] = index
        if len(self.values) == 2 and numbers.max() == 255 and not (numbers % 255).any():
            table[255] = table[255] if table[255] >= 0 else 1
        classes = table[numbers]
        if classes.min() < 0:
            known = sorted(value for values in self.values for value in values)
            raise MedprivError(
                f"the mask holds label {numbers[classes < 0].max()}, but data.classes covers only "
                f"{str(known)[1:-1]}. Name every label there, as in {{tumour: [1, 2, 4]}}"
            )
        return classes.astype(np.uint8)

    def to_numbers(self, classes: Array) -> Array:
        written = [values[0] for values in self.values]
        if written == list(range(len(written))):
            return classes
        return np.asarray(np.array(written, np.min_scalar_type(max(written)))[classes])
