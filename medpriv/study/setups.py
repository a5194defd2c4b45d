"""Where a study's sites are: on this machine, or elsewhere."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from medpriv.coordinator.method import Coordinator
from medpriv.protocol.links import Link
from medpriv.protocol.roster import COORDINATOR, Party
from medpriv.protocol.signatures import UNSIGNED_WARNING
from medpriv.study.config import StudyConfig
from medpriv.study.consent import Consenting, consenting, without
from medpriv.study.inheritance import take_up_starts
from medpriv.study.run_folder import RunFolder
from medpriv.study.wiring import Wiring
from medpriv.support.devices import pick_device
from medpriv.support.errors import MedprivError
from medpriv.support.progress import Progress
from medpriv.volumes.checks import Survey
from medpriv.volumes.manifest import PRIVATE_SPLITS, Case, Manifest, parse_manifest


@dataclass(frozen=True)
class Setup(ABC):
    """A config, and the way to its sites."""

    config: StudyConfig

    @abstractmethod
    def wire(self, folder: RunFolder, scratch: Path, progress: Progress) -> Wiring:
        """Check the manifest and every file."""

    def coordinator(self, wiring: Wiring) -> Coordinator:
        coordinator: Coordinator = self.config.record.load("coordinator")(wiring.public)
        return coordinator

    def prepare(
        self, folder: RunFolder, scratch: Path, progress: Progress
    ) -> tuple[Wiring, Coordinator]:
        try:
            pick_device(self.config.runtime.accelerator, self.config.runtime.devices)
        except MedprivError as error:
            raise MedprivError(f"runtime.accelerator or runtime.devices: {error}") from error
        wiring = self.wire(folder, scratch, progress)
        wiring.survey.warn()
        if wiring.has_patients and self.config.record.is_private and not wiring.earlier:
            take_up_starts(self.config)
        return wiring, self.coordinator(wiring)

    def _checked(
        self, manifest: Manifest, faults: Sequence[str], folder: RunFolder, progress: Progress
    ) -> Consenting:
        def survey(cases: Sequence[Case]) -> Survey:
            rows = replace(manifest, cases=tuple(cases))
            return self.config.data.survey(rows, progress).require_sound(faults)

        return consenting(self.config, manifest, folder, survey)


class OneMachine(Setup):
    """A study whose manifest holds every site's patients."""

    def wire(self, folder: RunFolder, scratch: Path, progress: Progress) -> Wiring:
        config, data, split = self.config, self.config.data, self.config.record.split
        if config.own.outside is True:
            raise MedprivError("On one machine, teachers.outside names the folder of their masks.")
        # A real run keeps its phantoms; a dry run's go with its scratch folder.
        path = data.manifest_path(folder.private if scratch == folder.scratch else scratch)
        manifest, faults = parse_manifest(path, sequences=data.channels)
        kept, survey, emptied = self._checked(manifest, faults, folder, progress)
        gone = {case.patient for case in manifest.cases} - {case.patient for case in kept.cases}
        # One who was declared public is no empty record, but leaves as public rows do.
        gone |= emptied & {case.patient for case in data.declared(manifest).split("public")}
        if not (manifest := without(data.declared(manifest), gone)).split(split):
            work = "learn" if split == "train" else "score"
            raise MedprivError(
                f"{path}: no row has split '{split}', so there is nothing to {work}."
            )
        return Wiring(config, manifest, survey, folder, scratch, progress, emptied=emptied)


@dataclass(frozen=True)
class Coordinated(Setup):
    """A study whose sites are elsewhere. It is given no train row."""

    link: Link
    simulated: bool = False

    def wire(self, folder: RunFolder, scratch: Path, progress: Progress) -> Wiring:
        config, data = self.config, self.config.data
        require_coordinated(config)
        manifest, faults = Manifest(Path("data.cases"), ()), list[str]()
        if data.cases:
            manifest, faults = parse_manifest(data.cases, sequences=data.channels)
        if any(map(manifest.split, PRIVATE_SPLITS)):
            raise MedprivError(
                f"{manifest.path}: a coordinator's manifest holds only public and test rows. The "
                "train and validation rows belong in each site's own."
            )
        manifest, survey, _ = self._checked(manifest, faults, folder, progress)
        sites = self.link, self.simulated, _party(config)
        return Wiring(config, manifest, survey, folder, scratch, progress, *sites)


def require_coordinated(config: StudyConfig) -> None:
    if not config.record.by_rounds or config.control:
        what = "A control" if config.control else f"method: {config.method}"
        raise MedprivError(f"{what} does not run across sites. Use medpriv train.")
    if not config.sizes(config.record.split):
        raise MedprivError(
            "Name the sites and their numbers of patients: --sites '{North: 30, South: 22}'."
        )
    if not (config.data.cases or config.data.channels):
        raise MedprivError(
            "Name the public scans with data.cases, or the channels with data.channels."
        )
    if config.privacy.ledgers or config.privacy.cap():
        raise MedprivError("Each site keeps its own ledger and cap. Remove them from this config.")
    if config.privacy.trust == "secure_sum" and not config.roster:
        raise MedprivError("A secure sum across sites needs a roster. See medpriv keys --help.")


def _party(config: StudyConfig) -> Party | None:
    if not config.roster:
        logging.getLogger("medpriv").warning(UNSIGNED_WARNING)
        return None
    party = Party.load(COORDINATOR, config.keys, config.roster)
    try:
        party.roster.require_sites(config.site_names)
    except MedprivError as error:
        raise MedprivError(f"{config.roster}: {error}. Add its line.") from error
    return party
