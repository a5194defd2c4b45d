"""Joining a coordinator to its sites. The sites get the private rows, and it gets the rest."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from medpriv.coordinator.brief import Brief
from medpriv.coordinator.federated import Federated
from medpriv.coordinator.links import Link, MemoryLink, SignedLink
from medpriv.coordinator.method import Method
from medpriv.coordinator.pate import Pate
from medpriv.coordinator.pooled import Dpsgd, NonPrivate
from medpriv.coordinator.probe import Probe
from medpriv.coordinator.settings import POOLED_SITE
from medpriv.coordinator.validation import Validation
from medpriv.models.model import provenance_of
from medpriv.privacy.account import Account, LedgerBinding
from medpriv.privacy.budget import Exposure
from medpriv.privacy.ledger import AGGREGATOR, EXPOSED, POOLED
from medpriv.privacy.provenance import Origin
from medpriv.privacy.register import Register, standing_register
from medpriv.privacy.statement import Purpose
from medpriv.protocol.messages import Request
from medpriv.protocol.roster import COORDINATOR, Keys, Party, Roster
from medpriv.site.config import OwnPolicy
from medpriv.site.guards import Protected
from medpriv.site.premises import Premises
from medpriv.site.site import Site
from medpriv.site.workers import Workers
from medpriv.study.config import StudyConfig
from medpriv.study.run_folder import PATIENTS_PIN, RunFolder
from medpriv.support.errors import MedprivError
from medpriv.support.names import file_name
from medpriv.support.progress import Progress
from medpriv.support.spec import digest
from medpriv.volumes.checks import Survey
from medpriv.volumes.identities import are_published
from medpriv.volumes.manifest import Case, Manifest, mask_names, released_names
from medpriv.volumes.scans import Task

METHODS: dict[str, Callable[[Brief], Method]] = {
    "pate": Pate,
    "probe": Probe,
    "dpsgd": Dpsgd,
    "federated": Federated,
    "nonprivate": NonPrivate,
    "validation": Validation,
}


@dataclass(frozen=True)
class Wiring:
    """A checked cohort, dealt out to a coordinator and to the sites on this machine."""

    config: StudyConfig
    manifest: Manifest
    task: Task
    survey: Survey
    folder: RunFolder
    #: The run that holds the teachers and ledgers: ``folder``, except in a later vote.
    home: RunFolder
    #: Emptied when the command ends. A dry run's lies outside the run's folder.
    scratch: Path
    progress: Progress
    #: Reaches the sites if they are elsewhere. The manifest then has no train rows.
    link: Link | None = None
    one_machine: bool = True
    #: By default, each public scan's label is named as the scan.
    label_names: Sequence[Path] = ()
    #: The coordinator's keys and roster, if its sites are elsewhere and it has them.
    party: Party | None = None
    #: In a later vote, what the study started from.
    origins: tuple[Origin, ...] | None = None

    @property
    def split(self) -> str:
        """The rows that the config's method reads."""
        return "validation" if self.config.method == "validation" else "train"

    @cached_property
    def brief(self) -> Brief:
        config, recipe = self.config, self.config.recipe()
        images = [case.images for case in self.manifest.split("public")]
        sizes, party = self._sizes(self.split), self.party or self._parties.get(COORDINATOR)
        masks = getattr(config.codec, "masks", None) if config.method == "pate" else None
        protected = Protected(self.manifest, self.test_is_public)
        firsts = [files[0] for files in images]
        needs_names = images and not self.label_names and (config.method == "pate" or config.styles)
        return Brief(
            study=self.folder.study,
            recipe=recipe,
            task=self.task,
            sizes=sizes,
            images=images,
            label_names=released_names(firsts, mask_names(firsts))
            if needs_names
            else self.label_names,
            codec_masks=protected.public_masks(masks, self.task) if masks else (),
            link=self._link([POOLED_SITE] if recipe.is_pooled else sizes),
            aggregator=self._ledger(AGGREGATOR),
            register=standing_register(),
            is_resumed=self.folder.started,
            folder=self.folder.private,
            draft=self.folder.draft,
            scratch=self.scratch,
            progress=self.progress,
            roster=party.roster if party else None,
            public_masks=self._public_masks(),
            study_origins=self.origins,
        )

    @cached_property
    def validation_brief(self) -> Brief | None:
        """For scoring the model that this study makes, if any site has patients for that."""
        if self.split != "train" or self.config.control or not (sizes := self._sizes("validation")):
            return None
        return replace(self.brief, sizes=sizes, link=self._link(sizes))

    @property
    def has_patients(self) -> bool:
        """Phantoms are nobody, and a control reads no patient, so they leave no record."""
        is_generated = self.config.data.phantoms and not self.config.data.cases
        return not (is_generated or self.config.control)

    @cached_property
    def register(self) -> Register:
        return standing_register() if self.has_patients else Register(self.scratch / "record")

    @cached_property
    def test_is_public(self) -> bool:
        if (declared := self.config.data.test_is_public) is not None:
            return declared
        scored = (f for f in self.survey.findings if f.case.split in ("test", "public"))
        return self.config.data.cases is None or are_published(scored)

    @cached_property
    def ledgers(self) -> dict[str, LedgerBinding]:
        """The ledgers that the sites on this machine charge, by name."""
        if self.config.method == "nonprivate":
            return {}
        own = self.site_ledgers(self.split)
        if not self.config.recipe().is_pooled:
            return own
        return {POOLED: self._ledger(POOLED), **own}

    def site_ledgers(self, split: str) -> dict[str, LedgerBinding]:
        sites = {file_name(site): own.keys() for site, own in self.manifest.sites(split).items()}
        inherited = self.brief.inherited
        return {
            name: replace(self._ledger(name, patients), inherited=inherited)
            for name, patients in sites.items()
        }

    def exposures(self) -> list[Account]:
        """Return the runs that record who is public, or is learned from without noise."""
        groups = {Purpose.PUBLIC: self.manifest.split("public")}
        if self.test_is_public and self.split == "train":
            groups[Purpose.PUBLIC] += self.manifest.split("test")
        if self.config.method == "nonprivate":
            groups[Purpose.NO_NOISE] = self.manifest.split("train")
        return [
            self._ledger(EXPOSED, {case.patient for case in cases}).account(
                f"{self.folder.study} {purpose}", Exposure(), purpose
            )
            for purpose, cases in groups.items()
            if cases and self.has_patients
        ]

    def pins(self) -> dict[str, str]:
        """Return digests of what must not change between a run's start and its resumption."""

        def people(split: str) -> str:
            cases = self.manifest.split(split)
            return digest(sorted((case.site, case.patient, case.fingerprint()) for case in cases))

        return {
            "method": self.config.method,
            "control": str(self.config.control),
            "privacy": self.config.privacy.model_copy(update={"ledgers": None}).digest(),
            "classes, channels or spacing": self.task.digest(),
            PATIENTS_PIN: people("train"),
            "the validation patients": people("validation"),
        }

    def premises(self, name: str, workers: Workers, request: Request) -> Premises:
        sites, config = self.manifest.sites(request.split), self.config
        is_pooled = config.recipe().is_pooled and request.split == "train"
        backbones = [backbone.name] if (backbone := config.model.backbone) else []
        if config.method == "validation":
            found = (folder.rglob("backbone") for folder in config.validation.models)
            backbones = [str(folder) for folders in found for folder in folders]
        patients: Mapping[str, Sequence[Case]]
        if is_pooled:
            patients = {patient: cases for s in sites.values() for patient, cases in s.items()}
            ledger = self._ledger(POOLED)
        else:
            patients, ledger = sites[name], self.site_ledgers(request.split)[file_name(name)]
        return Premises(
            name,
            dict.fromkeys(patients, ()) if self.config.control else patients,
            ledger,
            folder=self.home.private / "sites" / file_name(name),
            checkpoints=self.folder.private / "checkpoints",
            scratch=self.scratch / "sites" / file_name(name),
            members=list(self.ledgers.values())[1:] if is_pooled else (),
            backbones=backbones,
            workers=workers,
            accelerator=self.config.runtime.accelerator,
            progress=self.progress,
            party=self._parties.get(name),
            precision=config.runtime.precision,
            devices=config.runtime.devices,
            outside=own / name if isinstance(own := config.teachers.outside, Path) else None,
        )

    def _public_masks(self) -> list[Path | None]:
        data = self.config.data
        if not data.public_masks_are_usable or self.split != "train":
            return []
        public = self.manifest.split("public")
        if not any(masks := [case.mask for case in public]):
            raise MedprivError("data.public_masks_are_usable is on, but no public row has a mask.")
        Protected(self.manifest, self.test_is_public).require_own_masks(public, self.task)
        return masks

    def _sizes(self, split: str) -> dict[str, int]:
        if not self.link:
            return {site: len(patients) for site, patients in self.manifest.sites(split).items()}
        return dict(sorted(self.config.sizes(split).items()))

    def _link(self, names: Collection[str]) -> Link:
        if self.link:
            return SignedLink(self.link, self.party) if self.party else self.link
        privacy, workers = self.config.privacy, Workers(self.config.runtime.workers)
        raw, parties = privacy.trust == "aggregator", self._parties
        policy = OwnPolicy(max_epsilon=privacy.epsilon, raw_sums=raw, colluders=0, min_sites=1)
        sites = {n: Site(policy, partial(self.premises, n, workers), parties.get(n)) for n in names}
        link = MemoryLink({name: site.respond for name, site in sites.items()}, workers)
        return SignedLink(link, parties[COORDINATOR]) if parties else link

    @cached_property
    def _parties(self) -> dict[str, Party]:
        """For secure sums on this machine, everyone's keys. A resumed run needs the same ones."""
        if self.link or self.config.privacy.trust != "secure_sum":
            return {}
        if COORDINATOR in (sites := {*self._sizes("train"), *self._sizes("validation")}):
            raise MedprivError(f"In a secure sum, no site may be named {COORDINATOR}.")
        is_dry_run = self.scratch != self.folder.scratch and not self.home.started
        folder = (self.scratch if is_dry_run else self.home.private) / "keys"
        paths = {name: folder / f"{file_name(name)}.keys" for name in sites}
        keys = {name: Keys.load_or_create(path) for name, path in paths.items()}
        keys[COORDINATOR] = Keys()  # No mask or stored answer depends on them.
        roster = Roster({name: own.public for name, own in keys.items()})
        return {name: Party(name, own, roster) for name, own in keys.items()}

    def _ledger(self, name: str, patients: Collection[str] = ()) -> LedgerBinding:
        privacy, home = self.config.privacy, self.home
        cap = None if name in (AGGREGATOR, POOLED, EXPOSED) else privacy.cap()
        path = home.private / "ledgers" / f"{name}.ledger"
        if privacy.ledgers and not self.config.control:
            path = privacy.ledgers / path.name
        elif self.has_patients and not path.exists():  # A run of an earlier release has its own.
            folder = self.register.ledgers(privacy.cap() if name == POOLED else cap)
            path = folder / path.name
        about = {
            "study": self.folder.study,
            "starts": self._starts if patients and name != EXPOSED else [],
        }
        people = [self.survey.people[patient] for patient in patients]
        return LedgerBinding(path, cap, home.ledger_ids.get(name), people, self.register, about)

    @property
    def _starts(self) -> list[str]:
        """The studies whose results this one passes on."""
        earlier = [study for origin in self.brief.origins for study in origin.studies or ()]
        earlier += [provenance_of(folder).study for folder in self.config.validation.models]
        return sorted({*earlier, self.home.study} - {self.folder.study, ""})
