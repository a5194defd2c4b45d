"""Joining a coordinator to its sites. The sites get the private rows, and it gets the rest."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from medpriv.coordinator.public import PublicStudy
from medpriv.models.loading import provenance_of
from medpriv.privacy.account import Account, LedgerBinding
from medpriv.privacy.budget import Exposure
from medpriv.privacy.ledger import AGGREGATOR, EXPOSED, POOLED
from medpriv.privacy.provenance import Origin
from medpriv.privacy.records import Purpose
from medpriv.privacy.register import Register, standing_register
from medpriv.protocol.links import Link, MemoryLink, SignedLink
from medpriv.protocol.roster import COORDINATOR, Keys, Party, Roster
from medpriv.rounds.messages import Question
from medpriv.rounds.method import find_method
from medpriv.rounds.plan import TrainingRequest
from medpriv.site.config import OwnPolicy
from medpriv.site.data import SiteData
from medpriv.site.guards import Protected
from medpriv.site.site import Site
from medpriv.site.withdrawal import forget_in
from medpriv.site.workers import Workers
from medpriv.study.config import StudyConfig
from medpriv.study.consent import roll_of, without
from medpriv.study.run_folder import PATIENTS_PIN, RunFolder
from medpriv.support.errors import MedprivError
from medpriv.support.names import file_name
from medpriv.support.progress import Progress, no_progress
from medpriv.support.spec import digest
from medpriv.volumes.checks import Survey
from medpriv.volumes.manifest import PRIVATE_SPLITS, Case, Manifest, mask_names, released_names
from medpriv.volumes.scans import Task
from medpriv.volumes.sequences import unnamed_channels


@dataclass(frozen=True)
class Wiring:
    """A checked cohort, dealt out to a coordinator and to the sites on this machine."""

    config: StudyConfig
    manifest: Manifest
    survey: Survey
    folder: RunFolder
    #: Emptied when the command ends. A dry run's lies outside the run's folder.
    scratch: Path
    progress: Progress = no_progress
    #: Reaches the sites if they are elsewhere. The manifest then has no train rows.
    link: Link | None = None
    one_machine: bool = True
    #: The coordinator's keys and roster, if its sites are elsewhere and it has them.
    party: Party | None = None
    #: In a later vote: the study that holds the teachers and ledgers, what that started from, and
    #: the names of the new labels.
    earlier: RunFolder | None = None
    origins: tuple[Origin, ...] | None = None
    label_names: Sequence[Path] = ()
    #: Those who have withdrawn since the run began. They are still counted, and never read.
    emptied: frozenset[str] = frozenset()

    @property
    def home(self) -> RunFolder:
        return self.earlier or self.folder

    @cached_property
    def task(self) -> Task:
        named = self.config.data.channels or self.manifest.sequences
        return self.config.data.task(named or unnamed_channels(self.survey.channels))

    @property
    def split(self) -> str:
        """The rows that the config's method reads."""
        return self.config.record.split

    @cached_property
    def public(self) -> PublicStudy:
        config, recipe = self.config, self.config.recipe()
        images = [case.images for case in self.manifest.split("public")]
        sizes, party = self._sizes(self.split), self.party or self._parties.get(COORDINATOR)
        masks, names = recipe.own.public_masks, self.label_names
        if images and not names and (recipe.method.labels_public_scans or config.styles):
            firsts = [files[0] for files in images]
            names = released_names(firsts, mask_names(firsts))
        return PublicStudy(
            id=self.folder.study,
            recipe=recipe,
            task=self.task,
            sizes=sizes,
            images=images,
            label_names=names,
            other_masks=self._protected.public_masks(masks, self.task) if masks else (),
            link=self._link(sizes),
            local_site=self._local_site,
            aggregator=self._ledger(AGGREGATOR),
            register=standing_register(),
            is_resumed=self.folder.started,
            folder=self.folder.private,
            draft=self.folder.draft,
            scratch=self.scratch,
            progress=self.progress,
            roster=party.roster if party else Roster({}),
            public_masks=self._public_masks(),
            study_origins=self.origins,
            keeps_earlier_hash=self.folder.began_without_backbone_pin,
        )

    @cached_property
    def validation(self) -> PublicStudy | None:
        """For scoring the model that this study makes, if any site has patients for that."""
        if self.split != "train" or self.config.control or not (sizes := self._sizes("validation")):
            return None
        scoring = find_method("validation")
        recipe = replace(self.public.recipe, method=scoring, own=scoring.config())
        link, origins = self._link(sizes), self.public.origins
        return replace(self.public, recipe=recipe, sizes=sizes, link=link, study_origins=origins)

    @property
    def is_generated(self) -> bool:
        return not (self.config.data.cases or self.link)

    @property
    def has_patients(self) -> bool:
        """Phantoms are nobody, and a control reads no patient, so neither is charged."""
        return not (self.is_generated or self.config.control)

    @cached_property
    def register(self) -> Register:
        return standing_register() if self.has_patients else Register(self.scratch / "record")

    @cached_property
    def test_is_public(self) -> bool:
        scored = [f for f in self.survey.findings if f.case.split in ("test", "public")]
        return self.config.data.has_public_test(scored)

    @cached_property
    def ledgers(self) -> dict[str, dict[str, LedgerBinding]]:
        """The ledgers of the sites on this machine, by split and then by file name."""

        def of(split: str) -> dict[str, LedgerBinding]:
            sites = {file_name(site): own for site, own in self._present(split).items()}
            ledgers = {name: self._ledger(name, patients) for name, patients in sites.items()}
            return {n: replace(own, inherited=self.public.inherited) for n, own in ledgers.items()}

        return {split: of(split) for split in PRIVATE_SPLITS}

    @property
    def charged(self) -> dict[str, LedgerBinding]:
        """The ledgers that the config's method charges, by file name."""
        pooled = {POOLED: self._ledger(POOLED)} if self.config.own.is_pooled else {}
        return pooled | self.ledgers[self.split] if self.config.record.is_private else {}

    def private_ledgers(self) -> list[LedgerBinding]:
        return [ledger for split in self.ledgers.values() for ledger in split.values()]

    def exposures(self) -> list[Account]:
        """Return the runs that record who is public, or is learned from without noise."""
        data = self.config.data
        # Even a control learns from, or scores, those who were declared public.
        is_declared = data.public_patients or data.public_masks_are_usable or data.test_is_public
        if self.is_generated or not (self.has_patients or is_declared):
            return []
        groups = {Purpose.PUBLIC: self.manifest.split("public")}
        if self.test_is_public and self.split == "train":
            groups[Purpose.PUBLIC] += self.manifest.split("test")
        if not self.config.record.is_private:
            groups[Purpose.NO_NOISE] = self.manifest.split("train")
        return [
            self._ledger(EXPOSED, {case.patient for case in cases}).account(
                f"{self.folder.study} {purpose}", Exposure(), purpose
            )
            for purpose, cases in groups.items()
            if cases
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

    def site_data(self, name: str, split: str, workers: Workers) -> SiteData:
        sites, config = self._present(split), self.config
        backbones = [
            str(b) for folder in config.validation.models for b in folder.rglob("backbone")
        ]
        if config.model.backbone and self.split == "train":
            backbones = [config.model.backbone.name]
        if config.own.is_pooled and split == "train":
            sites = {name: dict(patient for site in sites.values() for patient in site.items())}
        return SiteData(
            name,
            dict.fromkeys(sites[name], ()) if config.control else sites[name],
            self.home.private / "sites" / file_name(name),
            self.scratch / "sites" / file_name(name),
            backbones,
            workers,
            config.runtime.accelerator,
            config.runtime.precision,
            config.runtime.devices,
            own / name if isinstance(own := config.own.outside, Path) else None,
            self.progress,
        )

    def _open(self, name: str, workers: Workers, asked: Question) -> tuple[SiteData, LedgerBinding]:
        data = self.site_data(name, split := asked.method.split, workers)
        if self.emptied or self.folder.left_out:  # The withdrawal may not have found this folder.
            roll = roll_of(self.config)
            forget_in(roll, [data.folder], roll.withdrawn([*self.survey.people.values()]))
        return data, self.ledgers[split][file_name(name)]

    def _present(self, split: str) -> dict[str, dict[str, list[Case]]]:
        """Return the cases of those who have not withdrawn, by site and then by patient."""
        sites = without(self.manifest, self.emptied).sites(split)
        for site in self.manifest.sites(split).keys() - sites:
            raise MedprivError(f"Every {split} patient of {site} has withdrawn. Start a new run.")
        return sites

    def _local_site(self, name: str, request: TrainingRequest) -> Any:
        members, ledger = self.ledgers["train"], self._ledger(POOLED)
        if not self.config.own.is_pooled:
            members, ledger = {}, members[file_name(name)]
        data, half = self.site_data(name, "train", Workers(1)), self.config.record.load("site")
        own = (c for c in self.manifest.split("train") if members or c.site == name)
        empty = {case.patient: () for case in own if case.patient in self.emptied}
        data = replace(data, patients={**data.patients, **empty})
        return half(request, data, ledger, [*members.values()], self.folder.private / "checkpoints")

    @property
    def _protected(self) -> Protected:
        return Protected(self.manifest, self.test_is_public)

    def _public_masks(self) -> list[Path | None]:
        if not self.config.data.public_masks_are_usable or self.split != "train":
            return []
        public = self.manifest.split("public")
        if not any(masks := [case.mask for case in public]):
            raise MedprivError("data.public_masks_are_usable is on, but no public row has a mask.")
        self._protected.require_own_masks(public, self.task)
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
        sites = {n: Site(policy, partial(self._open, n, workers), parties.get(n)) for n in names}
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
        register = standing_register() if name == EXPOSED else self.register
        cap = None if name in (AGGREGATOR, POOLED, EXPOSED) else privacy.cap()
        path = home.private / "ledgers" / f"{name}.ledger"
        if privacy.ledgers and not self.config.control:
            path = privacy.ledgers / path.name
        # A run of an earlier release has its own.
        elif (self.has_patients or name == EXPOSED) and not path.exists():
            path = register.ledgers(privacy.cap() if name == POOLED else cap) / path.name
        starts = self.starts if patients and name != EXPOSED else []
        about: dict[str, Any] = {"study": self.folder.study, "starts": starts}
        if patients:  # For a withdrawal: who got the release, and where the teachers are.
            about["cover"] = self.config.study.model_dump(mode="json")
            about["folder"] = str(home.private.resolve())
        people = [self.survey.people[patient] for patient in patients]
        return LedgerBinding(path, cap, home.ledger_ids.get(name), people, register, about)

    @cached_property
    def starts(self) -> list[str]:
        """The studies whose results this one passes on."""
        earlier = [study for origin in self.public.origins for study in origin.studies or ()]
        earlier += [provenance_of(folder).study for folder in self.config.validation.models]
        return sorted({*earlier, self.home.study} - {self.folder.study, ""})
