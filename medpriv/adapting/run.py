"""Holding patients out, keeping the better model, and marking it as not private."""

import random
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from medpriv.adapting.patients import read_patients
from medpriv.adapting.tuning import Tuner
from medpriv.models.loading import load_model
from medpriv.models.metrics import dice_by_patient
from medpriv.models.model import Segmenter
from medpriv.privacy.provenance import Provenance, weight_marks
from medpriv.privacy.register import standing_register
from medpriv.support.devices import pick_device
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_json
from medpriv.support.progress import Progress, no_progress
from medpriv.support.publishing import publish, refuse_existing, require_outside_release
from medpriv.volumes.geometry import Array
from medpriv.volumes.manifest import Case
from medpriv.volumes.scans import read_image

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.25, 10


@dataclass(frozen=True)
class Adaptation:
    """An adapted model's folder, and how it was chosen."""

    folder: Path
    patients: int
    held_out: tuple[str, ...]
    #: Their mean Dice under the released model, and under one that was tuned on the others.
    dice_before: float
    dice_after: float

    @property
    def is_tuned(self) -> bool:
        """If not, the folder holds the released weights."""
        return self.dice_after > self.dice_before


def adapt(
    source: Path, cases: Path, output: Path, cohort: str = "", progress: Progress = no_progress
) -> Adaptation:
    """Write the folder ``output``. No ledger is charged, so the patients stay as they were."""
    _require_vacant(output, source)
    (register := standing_register()).require_writable()
    release = load_model(source)
    release.to(pick_device())
    patients = read_patients(cases, release.spec.task, cohort, progress)
    made, results = Provenance.of_adapting(), []

    def write(draft: Path) -> None:
        tuner = Tuner(release, patients, draft / secrets.token_hex(8), progress)
        held = _held_out(list(patients))
        rest, own = [p for p in patients if p not in held], [c for p in held for c in patients[p]]
        before = _dice(release, own, "Scoring the released model", progress)
        after = _dice(
            tuner.tuned(rest, "Tuning on the others"), own, "Scoring the tuned model", progress
        )
        results.append(result := Adaptation(output, len(patients), held, before, after))
        # Even the released weights tell, by being kept, something of these patients.
        model = tuner.tuned(list(patients), "Tuning on all") if result.is_tuned else release
        register.note_product(_marks(model) - _marks(release), made)
        model.save(draft / output.name, statement := made.model_dump(mode="json"))
        write_json(draft / output.name / "privacy.json", {"format": 1, **statement})

    publish([output], secrets.token_hex(8), write)
    return results[0]


def _require_vacant(output: Path, source: Path) -> None:
    refuse_existing([output])
    require_outside_release(output, "an adapted model is not private")
    if output.resolve().is_relative_to(source.resolve()):
        raise MedprivError(f"{output} lies in the released model's folder. Use another --output.")


def _held_out(names: Sequence[str]) -> tuple[str, ...]:
    count = min(max(round(_HELD_OUT_SHARE * len(names)), 1), _MOST_HELD_OUT)
    return tuple(random.Random(0).sample(sorted(names), count))


def _dice(model: Segmenter, cases: Sequence[Case], stage: str, progress: Progress) -> float:
    task = model.spec.task

    def masks() -> Iterator[tuple[str, Array, Array]]:
        for done, case in enumerate(cases, 1):
            assert case.mask
            values, grid = read_image(case.images, len(task.channels))
            true, _ = task.read_mask_quietly(case.mask, grid)
            yield case.patient, model.segment(values, grid), true
            progress(stage, done, len(cases))

    return fmean(dice_by_patient(masks(), task).values())


def _marks(model: Segmenter) -> set[bytes]:
    return weight_marks(w for own, _ in model.networks() for w in own.network.state_dict().values())
