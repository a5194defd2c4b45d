"""Labelling more public scans with a finished study's teachers, at a further cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from medpriv.coordinator.method import Coordinator
from medpriv.labelling.inputs import find_scans
from medpriv.models.loading import load_model, load_spec
from medpriv.models.settings import TrainingSpec
from medpriv.privacy.provenance import Origin
from medpriv.site.guards import Protected
from medpriv.study.config_file import load_config
from medpriv.study.consent import consenting, counted
from medpriv.study.run_folder import PATIENTS_PIN, RunFolder
from medpriv.study.setups import Setup
from medpriv.study.wiring import Wiring
from medpriv.support.errors import MedprivError
from medpriv.support.files import read_json
from medpriv.support.progress import Progress, no_progress
from medpriv.volumes.checks import survey_cases
from medpriv.volumes.manifest import Case, read_manifest, released_names

# What the teachers were made from. The new vote has its own budget and scans.
_TEACHER_PINS = ("method", "control", "classes, channels or spacing", PATIENTS_PIN)
_NEW = "the new public scans"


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

    def wire(self, folder: RunFolder, scratch: Path, progress: Progress) -> Wiring:
        data, home, task = (
            self.config.data,
            self.home,
            load_spec(self.home.release / "model")[0].task,
        )
        path = data.cases or home.private / "phantoms/cases.csv"
        manifest = data.declared(read_manifest(path, sequences=data.channels))
        tests = manifest.split("test") if data.test_is_public is None else []
        tested = data.survey(replace(manifest, cases=tuple(tests)), no_progress).require_sound()
        protected = Protected(manifest, data.has_public_test(tested.findings))
        for source in (path for path in self.inputs if path.suffix.lower() == ".csv"):
            listed = read_manifest(source, sequences=task.channels, study=False)
            protected.require_public(source, listed.cases)
        scans = find_scans(self.inputs, folder.release, task.channels)
        new = [Case(_NEW, "", "public", scan.images, None) for scan in scans]
        # Checking them together refuses a protected scan among the new ones.
        rows, survey, emptied = consenting(
            self.config,
            replace(manifest, cases=(*protected.cases, *new)),
            folder,
            lambda cases: survey_cases(cases, len(task.channels), task, progress, data),
        )
        survey.require_sound([scan.fault for scan in scans if scan.fault])
        if new and not rows.split("public"):
            raise MedprivError("A new scan is of a patient who has withdrawn. Take it out.")
        names = [scan.mask.relative_to(folder.release) for scan in scans]
        stated = read_json(home.release / "privacy.json", version=1).get("started_from", ())
        wiring = Wiring(
            self.config,
            replace(manifest, cases=(*rows.split("train"), *new)),
            survey,
            folder,
            scratch,
            progress,
            earlier=home,
            emptied=emptied,
            origins=TypeAdapter(tuple[Origin, ...]).validate_python(stated),
            label_names=released_names([scan.images[0] for scan in scans], names),
        )
        taught = {origin.sha256 for origin in wiring.public.origins if origin.of == "teachers"}
        if taught != {start.origin.sha256 for start in wiring.public.starts.values()}:
            raise MedprivError(f"teachers.weights is not the file that {home.root} started from.")
        first = replace(wiring, manifest=counted(self.config, manifest, home))
        if home.changed(first.pins(), _TEACHER_PINS):
            raise MedprivError(f"{path}: the patients or their files are not those of {home.root}.")
        return wiring

    def coordinator(self, wiring: Wiring) -> Coordinator:
        later, model = self.config.record.load("later"), load_model(self.home.release / "model")
        coordinator: Coordinator = later(wiring.public, self.home.study, model)
        return coordinator
