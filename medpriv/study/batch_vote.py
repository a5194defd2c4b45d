"""Labelling more public scans with a finished study's teachers, at a further cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from medpriv.labelling.inputs import find_scans
from medpriv.models.model import load_model
from medpriv.models.settings import TrainingSpec
from medpriv.privacy.provenance import Origin
from medpriv.site.guards import Protected
from medpriv.study.config_file import load_config
from medpriv.study.run_folder import PATIENTS_PIN, RunFolder
from medpriv.study.setups import Prepared, Setup, check_device
from medpriv.study.wiring import Wiring
from medpriv.support.errors import MedprivError
from medpriv.support.files import read_json
from medpriv.support.progress import Progress
from medpriv.volumes.checks import survey_cases
from medpriv.volumes.manifest import Case, read_manifest, released_names

# What the teachers were made from. The new vote has its own budget and scans.
_TEACHER_PINS = ("method", "control", "classes, channels or spacing", PATIENTS_PIN)


@dataclass(frozen=True)
class BatchVote(Setup):
    """A vote with a run folder of its own, and the study's teachers and ledgers."""

    home: RunFolder
    inputs: Sequence[Path]

    @classmethod
    def of(cls, run: Path, inputs: Sequence[Path], overrides: dict[str, object]) -> "BatchVote":
        if not (run / "release/model").is_dir() or not (run / "private/run.json").is_file():
            raise MedprivError(f"{run}: name a finished study, with release/model and private/.")
        config = load_config(run / "private/config.yaml", overrides)
        if "later" not in config.record.parts:
            raise MedprivError(f"{run}: only a PATE run has teachers. Use medpriv label instead.")
        if config.sites and not (run / "private/sites").is_dir():
            raise MedprivError(f"{run}: this study's teachers are at its sites. Use medpriv label.")
        if config.output.resolve().is_relative_to(run.resolve()):
            raise MedprivError(f"{config.output}: put --output outside the study's folder.")
        config = config.model_copy(update=config.recipe().own.for_later_run(run / "release"))
        # No model is trained, so its start is not read again. The statement still names it.
        model = config.model.model_copy(update={"weights": None, "pretraining": TrainingSpec()})
        data = config.data.model_copy(update={"public_masks_are_usable": False})
        config = config.model_copy(update={"model": model, "data": data})
        return cls(config, RunFolder(run, finished=True), inputs)

    def prepare(self, folder: RunFolder, scratch: Path, progress: Progress) -> Prepared:
        config, home, model = self.config, self.home, load_model(self.home.release / "model")
        check_device(config)
        path, task = config.data.cases or home.private / "phantoms/cases.csv", model.spec.task
        manifest = config.data.declared(read_manifest(path, sequences=config.data.channels))
        protected = Protected(manifest, bool(config.data.test_is_public))
        for source in (path for path in self.inputs if path.suffix.lower() == ".csv"):
            listed = read_manifest(source, sequences=task.channels, study=False)
            protected.require_public(source, listed.cases)
        scans = find_scans(self.inputs, folder.release, task.channels)
        new = [Case("the new public scans", "", "public", scan.images, None) for scan in scans]
        # Checking them together refuses a protected scan among the new ones.
        cases = (*protected.cases, *new)
        survey = survey_cases(cases, len(task.channels), task, progress, config.data)
        survey.require_sound([scan.fault for scan in scans if scan.fault])
        manifest = replace(manifest, cases=(*manifest.split("train"), *new))
        names = [scan.mask.relative_to(folder.release) for scan in scans]
        names = released_names([scan.images[0] for scan in scans], names)
        places = folder, home, scratch
        wiring = Wiring(config, manifest, task, survey, *places, progress, label_names=names)
        stated = read_json(home.release / "privacy.json", version=1).get("started_from", ())
        wiring = replace(wiring, origins=TypeAdapter(tuple[Origin, ...]).validate_python(stated))
        taught = {origin.sha256 for origin in wiring.public.origins if origin.of == "teachers"}
        if taught != {start.origin.sha256 for start in wiring.public.starts.values()}:
            raise MedprivError(f"teachers.weights is not the file that {home.root} started from.")
        if home.changed(wiring.pins(), _TEACHER_PINS):
            raise MedprivError(f"{path}: the patients or their files are not those of {home.root}.")
        return wiring, config.record.load("later")(wiring.public, home.study, model)
