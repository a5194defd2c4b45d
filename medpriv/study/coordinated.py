"""A study whose sites are elsewhere. It is given no private file."""

from dataclasses import dataclass
from pathlib import Path

from medpriv._errors import MedprivError
from medpriv._progress import Progress
from medpriv.federation.replies import Link
from medpriv.study.config import StudyConfig
from medpriv.study.context import Context, check_device
from medpriv.study.method import Method
from medpriv.study.run import METHODS, checked_task
from medpriv.study.run_folder import RunFolder
from medpriv.volumes.manifest import Manifest, parse_manifest


@dataclass(frozen=True)
class Coordinated:
    config: StudyConfig
    link: Link
    simulated: bool = False

    def prepare(
        self, folder: RunFolder, scratch: Path, progress: Progress
    ) -> tuple[Context, Method]:
        config, data = self.config, self.config.data
        require_coordinated(config)
        check_device(config)
        manifest, faults = (
            parse_manifest(data.cases, sequences=data.channels)
            if data.cases
            else (Manifest(Path("data.cases"), ()), [])
        )
        if manifest.split("train"):
            raise MedprivError(
                f"{manifest.path}: a coordinator's manifest holds only public and test rows. The "
                "train rows belong in each site's own."
            )
        task = checked_task(data, manifest, faults, progress)
        context = Context(
            config, manifest, task, folder, scratch, progress, folder, self.link, self.simulated
        )
        return context, METHODS[config.method](context)


def require_coordinated(config: StudyConfig) -> None:
    if config.method not in ("pate", "federated") or config.control:
        raise MedprivError("Only the methods pate and federated run across sites, without control.")
    if not config.sites:
        raise MedprivError(
            "Name the sites and their numbers of patients: --sites '{North: 30, South: 22}'."
        )
    if not (config.data.cases or config.data.channels):
        raise MedprivError(
            "Name the public scans with data.cases, or the channels with data.channels."
        )
    if config.privacy.ledgers or config.privacy.cap():
        raise MedprivError("Each site keeps its own ledger and cap. Remove them from this config.")
