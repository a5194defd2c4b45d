"""Where a study's sites are: on this machine, or elsewhere."""

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from lightning.fabric.utilities.exceptions import MisconfigurationException

from medpriv.coordinator.method import Coordinator
from medpriv.protocol.links import Link
from medpriv.protocol.roster import COORDINATOR, Party
from medpriv.protocol.signatures import UNSIGNED_WARNING
from medpriv.study.config import DataConfig, StudyConfig
from medpriv.study.run_folder import RunFolder
from medpriv.study.wiring import Wiring
from medpriv.support.devices import pick_device
from medpriv.support.errors import MedprivError
from medpriv.support.progress import Progress
from medpriv.volumes.checks import Survey
from medpriv.volumes.manifest import PRIVATE_SPLITS, Manifest, parse_manifest
from medpriv.volumes.phantoms import write_phantoms
from medpriv.volumes.scans import Task
from medpriv.volumes.sequences import unnamed_channels

#: A study that has passed its checks, and is ready to run.
Prepared = tuple[Wiring, Coordinator]


@dataclass(frozen=True)
class Setup(ABC):
    """A config, and the way to its sites."""

    config: StudyConfig

    @abstractmethod
    def prepare(self, folder: RunFolder, scratch: Path, progress: Progress) -> Prepared:
        """Check the device, the manifest and every file."""


class OneMachine(Setup):
    """A study whose manifest holds every site's patients."""

    def prepare(self, folder: RunFolder, scratch: Path, progress: Progress) -> Prepared:
        config, data = self.config, self.config.data
        check_device(config)
        if (path := data.cases) is None:
            if data.phantoms is None:
                raise MedprivError("Name your manifest with --data.cases FILE.")
            # A real run keeps its phantoms; a dry run's go with its scratch folder.
            place = folder.private if scratch == folder.scratch else scratch
            path = write_phantoms(data.phantoms, place / "phantoms")
        manifest, faults = parse_manifest(path, sequences=data.channels)
        task, survey = _checked(data, manifest, faults, progress)
        places = folder, folder, scratch
        wiring = Wiring(config, data.declared(manifest), task, survey, *places, progress)
        if not wiring.manifest.split(wiring.split):
            work = "learn" if wiring.split == "train" else "score"
            raise MedprivError(
                f"{path}: no row has split '{wiring.split}', so there is nothing to {work}."
            )
        if config.own.outside is True:
            raise MedprivError("On one machine, teachers.outside names the folder of their masks.")
        return wiring, config.record.load("coordinator")(wiring.public)


@dataclass(frozen=True)
class Coordinated(Setup):
    """A study whose sites are elsewhere. It is given no train row."""

    link: Link
    simulated: bool = False

    def prepare(self, folder: RunFolder, scratch: Path, progress: Progress) -> Prepared:
        config, data = self.config, self.config.data
        require_coordinated(config)
        check_device(config)
        manifest, faults = Manifest(Path("data.cases"), ()), list[str]()
        if data.cases:
            manifest, faults = parse_manifest(data.cases, sequences=data.channels)
        if any(map(manifest.split, PRIVATE_SPLITS)):
            raise MedprivError(
                f"{manifest.path}: a coordinator's manifest holds only public and test rows. The "
                "train and validation rows belong in each site's own."
            )
        task, survey = _checked(data, manifest, faults, progress)
        places, link = (folder, folder, scratch), (self.link, self.simulated)
        wiring = Wiring(
            config, manifest, task, survey, *places, progress, *link, party=_party(config)
        )
        return wiring, config.record.load("coordinator")(wiring.public)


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


def check_device(config: StudyConfig) -> None:
    try:
        pick_device(config.runtime.accelerator, config.runtime.devices)
    except (MisconfigurationException, RuntimeError) as error:
        raise MedprivError(f"runtime.accelerator or runtime.devices: {error}") from error


def _checked(
    data: DataConfig, manifest: Manifest, faults: list[str], progress: Progress
) -> tuple[Task, Survey]:
    """Open every file, and refuse the cohort with all its faults at once."""
    survey = data.survey(manifest, progress).require_sound(faults)
    survey.warn()
    channels = data.channels or manifest.sequences or unnamed_channels(survey.channels)
    return data.task(channels), survey
