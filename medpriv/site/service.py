"""A site that runs on its own, from its own config."""

import math
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from medpriv.features.backbone import find_backbone
from medpriv.models.cost import ScanSizes, SiteSizes, preparing
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.accounting import check_target
from medpriv.protocol.roster import Party
from medpriv.rounds.halves import cost_at_site
from medpriv.rounds.messages import Question
from medpriv.rounds.site import SiteRun
from medpriv.site.config import LargestScan, SiteConfig
from medpriv.site.data import SiteData
from medpriv.site.policy import check_cost
from medpriv.site.roll import Roll
from medpriv.site.site import Site
from medpriv.site.withdrawal import forget_at_site, mend_ledger
from medpriv.site.workers import Workers
from medpriv.support.errors import MedprivError, WithdrawnError
from medpriv.support.files import exclusive_folder
from medpriv.support.names import identity
from medpriv.support.progress import Progress, no_progress
from medpriv.support.scratch import lasting_scratch
from medpriv.volumes.checks import Finding, survey_cases
from medpriv.volumes.manifest import PRIVATE_SPLITS, raise_faults, read_manifest

LEAST_SECONDS, _TIME_MARGIN, _DAY = 2.0, 2, 24 * 3600


class SiteService(Site):
    """A site with a standing ledger, which answers a coordinator elsewhere."""

    def __init__(self, config: SiteConfig, progress: Progress = no_progress) -> None:
        party = None
        if config.roster:
            party = Party.load(identity(config.name), config.keys, config.roster)
        elif not config.policy.unsigned:
            raise MedprivError(
                "This site answers only signed requests, and its config names no roster. See "
                "medpriv keys --help, or set policy.unsigned: true to answer whoever asks."
            )
        super().__init__(config.policy, self._open, party)
        self.config, self.progress, self._listed = config, progress, (b"", 0)
        #: How many withdrawals were on record when the folder was last cleared of them.
        self._forgotten = 0
        #: The run, stage and setup that the latest new answer left prepared.
        self._worked: tuple[SiteRun, str, str] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold the site's folder. What abandoned plans and withdrawals left is cleared away."""
        with exclusive_folder(self.config.folder, self.config.folder / "scratch"):
            for plan in self.cache.iterdir():
                if time.time() - plan.stat().st_mtime > self.policy.max_age_days * _DAY:
                    shutil.rmtree(plan)
            self._finish_withdrawals()
            try:
                yield
            finally:
                self._finish_withdrawals()

    def _finish_withdrawals(self) -> None:
        if (count := (roll := Roll.of(self.config)).ledger.withdrawals()) != self._forgotten:
            mend_ledger(roll)
            forget_at_site(roll, is_locked=True)
            self._forgotten = count

    @cached_property
    def cache(self) -> Path:
        return lasting_scratch(self.config.folder, self.config.scratch)

    @cached_property
    def ledger(self) -> LedgerBinding:
        config, roll = self.config, Roll.of(self.config)
        binding = replace(roll.ledger, known_id=roll.opened().id)
        known = {entry.run.id[:32] for entry in binding.entries()}
        if any(each.name not in known for each in config.folder.glob("studies/*/answered/[!.]*")):
            raise MedprivError(
                f"{config.ledger}: this ledger is an older copy, and lacks an answer that was sent "
                "out. Restore the latest."
            )
        return binding

    def admit(self, question: Question) -> SiteRun:
        """A live site looks at its patients again after a withdrawal, or a changed manifest."""
        cases, withdrawals = self.config.cases, Roll.of(self.config).ledger.withdrawals()
        if (
            listed := (cases.read_bytes() if cases.is_file() else b"", withdrawals)
        ) != self._listed:
            self._run, self._listed = None, listed
        return super().admit(question)

    def answer(self, question: Question, run: SiteRun) -> bytes:
        """If a patient withdraws during the round, it is worked out again without them."""
        with suppress(WithdrawnError), run.data.workers:
            before, worked, self._worked = run.account.position(), self._worked, None
            answer = super().answer(question, run)
            stage = run.plan.rounds[question.round - 1].stage
            is_new = run.account.position() != before
            self._worked = (run, stage.name, question.setup_sha256) if is_new else worked
            return answer
        self._run = None
        return self.answer(question, self.admit(question))

    def seconds_for(self, question: Question, run: SiteRun) -> float:
        """Return the time that an admitted round is allowed.

        Unless the config sets it, allow for a lot with every patient, whose scans are all as large
        as was declared. A restart, another request or another setup has the site prepare again.
        """
        if self.config.round_seconds:
            return self.config.round_seconds
        round_ = run.plan.rounds[min(question.round, len(run.plan.rounds)) - 1]
        half, stage = question.method.load("site"), replace(round_.stage, rate=1.0)
        once, whole = half.cost(question.request, stage, self._declared)
        worked, *setup = self._worked or (None, "", "")
        if not round_.step or worked is not run or setup != [stage.name, question.setup_sha256]:
            whole += once
        if round_.number == 1 or worked is not run:  # The site checks its files.
            scans = self._declared.scans
            whole += preparing(scans, question.request.task).times(scans.count)
        return max(LEAST_SECONDS, _TIME_MARGIN * whole.seconds)

    def _open(self, question: Question) -> tuple[SiteData, LedgerBinding]:
        config, request = self.config, question.request
        task, split, self._worked = request.task, question.method.split, None
        if request.delta > (config.lifetime_delta or 1):
            raise MedprivError(f"its delta of {request.delta:g} is above the lifetime cap")
        manifest = read_manifest(config.cases, sequences=task.channels)
        if not (patients := manifest.sites(split).get(config.name)):
            raise MedprivError(f"{config.cases}: no {split} row has the site {config.name}.")
        check_target(request.epsilon, request.delta, len(patients))
        largest, room = config.largest_scan, self.policy.max_memory_gigabytes
        scans = ScanSizes(largest.per_patient * len(patients), largest.voxels, largest.mm)
        backbone = partial(find_backbone, config.policy.backbones)
        sizes = SiteSizes(len(patients), scans, backbone, Workers(config.workers).count)
        cost = partial(cost_at_site, question.method, request)
        while sizes.workers > 1 and cost(sizes).gigabytes > room:
            sizes = sizes._replace(workers=sizes.workers - 1)
        check_cost(cost(sizes), self.policy)
        # Both splits are checked, which finds one person's scan under two IDs.
        cases = [c for c in manifest.cases if c.site == config.name and c.split in PRIVATE_SPLITS]
        survey, gone = (roll := Roll.of(config)).surveyed(
            cases, lambda own: survey_cases(own, len(task.channels), task, self.progress, config)
        )
        survey.require_sound().warn()
        if self.ledger.withdrawals():
            mend_ledger(roll)
            forget_at_site(roll, gone)
        if not (patients := {name: own for name, own in patients.items() if name not in gone}):
            raise MedprivError(f"every {split} patient of {config.name} has withdrawn")
        own = [finding for finding in survey.findings if finding.case.patient in patients]
        raise_faults(list(_too_large(own, largest)))
        #: What the work will really take. It is only for the operator.
        self.cost = cost(sizes._replace(scans=ScanSizes.mean([f.grid for f in own if f.grid])))
        self._declared = sizes
        data = SiteData(
            config.name,
            patients,
            config.folder / "studies" / request.work_name(),
            self.cache,
            config.policy.backbones,
            Workers(sizes.workers),
            config.accelerator,
            config.precision,
            outside=config.teachers,
            # The terminal sets new progress bars between a quote and its answer.
            progress=lambda *report: self.progress(*report),
        )
        starts = request.inherited.studies if request.inherited else ()
        about: dict[str, object] = {
            "study": request.study,
            "starts": starts,
            "site": config.name,
            "sent": True,
        }
        about["cover"] = question.cover.study.model_dump(mode="json")
        people = [survey.people[patient] for patient in patients]
        return data, replace(self.ledger, patients=people, about=about, inherited=request.inherited)


def _too_large(findings: Sequence[Finding], largest: LargestScan) -> Iterator[str]:
    """The declared sizes decide what is accepted, so that no patient's own sizes do."""
    shares: dict[str, list[float]] = {}
    for case, grid in ((finding.case, finding.grid) for finding in findings if finding.grid):
        voxels = math.prod(grid.shape)
        volume = voxels * math.prod(grid.ras_spacing) / math.prod(largest.mm)
        shares.setdefault(case.patient, []).append(max(voxels / math.prod(largest.voxels), volume))
    for patient, own in shares.items():
        if max(own) > 1 or sum(own) > largest.per_patient:
            yield (
                f"The scans of {patient} are larger or more than this site's config declares. "
                "Raise largest_scan.voxels, largest_scan.mm or largest_scan.per_patient."
            )
