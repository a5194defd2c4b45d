"""A site that runs on its own, from its own config."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from medpriv.models.cost import Cost, ScanSizes
from medpriv.privacy.account import Account, LedgerBinding
from medpriv.privacy.accounting import check_target
from medpriv.privacy.tables import Cap
from medpriv.protocol.federated import PLAN, ROUND
from medpriv.protocol.messages import Parties, Request
from medpriv.protocol.roster import Party
from medpriv.protocol.signatures import without_signature
from medpriv.protocol.wire import require_size, unpack
from medpriv.site.config import SiteConfig
from medpriv.site.premises import Premises
from medpriv.site.site import Site
from medpriv.site.workers import Workers
from medpriv.support.errors import MedprivError
from medpriv.support.files import exclusive_folder, read_json, write_json
from medpriv.support.names import identity
from medpriv.support.progress import Progress, no_progress
from medpriv.support.scratch import claimed, scratch_of
from medpriv.volumes.checks import survey_cases
from medpriv.volumes.manifest import PRIVATE_SPLITS, read_manifest

FORMAT = 1
_SLOW_ROUND = (
    "Warning: a round took %.3g seconds, but round_seconds is %g, so its timing may show how many "
    "patients were sampled. Raise round_seconds."
)


@dataclass(frozen=True)
class Quote:
    """What a request would cost."""

    account: Account
    patients: int
    #: The ledger already counts it.
    paid: bool
    cost: Cost
    #: How the request asks for its sums to be added, if they are secure sums.
    parties: Parties | None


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
        self.config, self.progress = config, progress

    @contextmanager
    def running(self) -> Iterator[None]:
        folder = self.config.folder
        with exclusive_folder(folder, folder / "scratch"), claimed(folder, self._scratch):
            yield

    @cached_property
    def _scratch(self) -> Path:
        return scratch_of(self.config.folder, self.config.scratch)

    @cached_property
    def ledger(self) -> LedgerBinding:
        """The site's folder remembers its ledger, so that a lost one is not quietly replaced."""
        config, note = self.config, self.config.folder / "site.json"
        binding = LedgerBinding(
            config.ledger, Cap.given(config.lifetime_epsilon, config.lifetime_delta)
        )
        if not note.exists():
            write_json(note, {"format": FORMAT, "ledger": binding.open().id})
        return replace(binding, known_id=read_json(note, version=FORMAT)["ledger"])

    def quote(self, content: bytes) -> Quote:
        """Run every check, and spend nothing."""
        responder, message = self.admit(content)
        account = responder.quote(message)
        paid = account.is_begun()
        premises, parties = responder.premises, responder.request.parties
        assert premises.sizes is not None
        return Quote(account, len(premises.patients), paid, responder.cost(premises.sizes), parties)

    def respond(self, content: bytes) -> bytes:
        require_size(content, self.policy.max_bytes)
        started, pace, kind = time.monotonic(), self.config.round_seconds, None
        try:
            with suppress(MedprivError):  # Admitting it gives the cause.
                kind = unpack(without_signature(content)).kind
            responder, message = self.admit(content)
            with responder.premises.workers:
                return self.answer(responder, message, content)
        finally:
            # An answer or a refusal leaves at a whole multiple of the pace.
            taken = time.monotonic() - started
            if kind == ROUND and taken > pace:
                logging.getLogger("medpriv").warning(_SLOW_ROUND, taken, pace)
            if kind in (PLAN, ROUND):
                time.sleep((started - time.monotonic()) % pace)

    def _open(self, request: Request) -> Premises:
        config, task = self.config, request.task
        if request.delta > (config.lifetime_delta or 1):
            raise MedprivError(f"its delta of {request.delta:g} is above the lifetime cap")
        manifest, split = read_manifest(config.cases, sequences=task.channels), request.split
        if not (patients := manifest.sites(split).get(config.name)):
            raise MedprivError(f"{config.cases}: no {split} row has the site {config.name}.")
        check_target(request.epsilon, request.delta, len(patients))
        largest = config.largest_scan
        sizes = ScanSizes(largest.per_patient * len(patients), largest.voxels, largest.mm)
        about = {"study": request.study, "site": config.name, "sent": True}
        # Both splits are checked, which finds one person's scan under two IDs.
        cases = [c for c in manifest.cases if c.site == config.name and c.split in PRIVATE_SPLITS]
        survey = survey_cases(cases, len(task.channels), task, self.progress, config)
        survey.require_sound().warn()
        people = [survey.people[patient] for patient in patients]
        ledger = replace(self.ledger, patients=people, about=about, inherited=request.inherited)
        return Premises(
            config.name,
            patients,
            ledger,
            folder=config.folder / "studies" / request.work_name(),
            checkpoints=config.folder / "checkpoints",
            scratch=self._scratch / "scans",
            backbones=config.policy.backbones,
            workers=Workers(config.workers),
            accelerator=config.accelerator,
            # The terminal sets new progress bars between a quote and its answer.
            progress=lambda *report: self.progress(*report),
            party=self.party,
            precision=config.precision,
            outside=config.teachers,
            sizes=sizes,
        )
