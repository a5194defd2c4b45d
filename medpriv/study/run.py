"""A study from its config to its release."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from medpriv.coordinator.method import Method, Preview
from medpriv.coordinator.release import naming_backbone, write_models, write_report
from medpriv.coordinator.validation import Validation, validated
from medpriv.coordinator.vote import Vote
from medpriv.models.model import Segmenter, load_model
from medpriv.models.training import pick_device
from medpriv.planning.forecast import describe
from medpriv.planning.work import needs_of
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.budget import Budget
from medpriv.privacy.ledger import AGGREGATOR
from medpriv.privacy.statement import Statement
from medpriv.report.scores import NoisyScore, Score
from medpriv.site.pate import Voter
from medpriv.site.workers import Workers
from medpriv.study.config_file import dump_config
from medpriv.study.inheritance import check_starts, note_products
from medpriv.study.outlines import own_outline
from medpriv.study.room import check_room
from medpriv.study.run_folder import RunFolder
from medpriv.study.scores import write_scores
from medpriv.study.setups import Setup
from medpriv.study.wiring import Wiring
from medpriv.support.files import rename_durably, write_atomically
from medpriv.support.progress import Progress, no_progress
from medpriv.support.scratch import scratch_of
from medpriv.support.spec import digest


@dataclass(frozen=True)
class Release:
    """The part of a finished run that may be shared."""

    #: The run's ``release`` folder.
    folder: Path
    guarantee: Statement
    #: By what was scored. Empty unless the config declares the test split public.
    class_scores: dict[str, Score]
    #: The noisy scores on validation patients, one for each model.
    validation: Sequence[NoisyScore] = ()

    @property
    def scores(self) -> dict[str, float]:
        """Mean Dice by what was scored."""
        return {name: score.dice for name, score in self.class_scores.items()}

    @property
    def statement(self) -> dict[str, Any]:
        """The content of ``privacy.json``."""
        return self.guarantee.to_json()

    @cached_property
    def model(self) -> Segmenter:
        """The released model, as ``load_model`` gives it."""
        (model := load_model(self.folder / "model")).to(pick_device())
        return model


def preview_setup(setup: Setup, progress: Progress = no_progress) -> Preview:
    """Run every check, and describe the study. Nothing is spent, and no run folder is made."""
    if disk := setup.config.runtime.scratch:
        disk.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=disk) as scratch:
        return _preview(*setup.prepare(RunFolder(setup.config.output), Path(scratch), progress))


def run_setup(
    setup: Setup,
    progress: Progress = no_progress,
    announce: Callable[[Preview], None] = lambda preview: None,
) -> Release:
    """Start or resume a study. ``announce`` is called when all checks have passed."""
    config, folder = setup.config, RunFolder(setup.config.output, disk=setup.config.runtime.scratch)
    with folder.locked():
        wiring, method = setup.prepare(folder, folder.scratch, progress)
        announce(_preview(wiring, method))
        pins, brief, ledgers = _pins(wiring, method), wiring.brief, dict(wiring.ledgers)
        if scoring := wiring.validation_brief:
            ledgers |= wiring.site_ledgers("validation")
        sums_votes = scoring or config.method in ("pate", "probe", "validation")
        if sums_votes and config.privacy.trust == "aggregator":
            ledgers[AGGREGATOR] = brief.aggregator
        ledger_ids = {name: ledger.open().id for name, ledger in ledgers.items()}
        write_atomically(folder.private / "config.yaml", dump_config(config))
        folder.start(pins, ledger_ids)
        for exposure in wiring.exposures():
            exposure.reserve()

        product = method.run()
        missing = tuple(
            sorted(brief.sizes.keys() - {*product.statement.sites, *product.statement.validation})
        )
        statement = replace(
            naming_backbone(brief, product.statement, product.model),
            origins=brief.origins,
            study=folder.study if wiring.has_patients else None,
            run_budget=(config.privacy.epsilon, config.privacy.delta),
            method=config.method,
            control=config.control,
            one_machine=wiring.one_machine,
            missing_sites=missing if wiring.link else None,
        )
        write_models(brief, product := replace(product, statement=statement))
        note_products(wiring, product, method.workshop.starting_weights if product.model else {})
        scores = write_scores(wiring, product)
        if scoring:  # Last, so that nothing is left that could fail and have it asked again.
            product = validated(product, scoring)
        public = scores if wiring.test_is_public else {}
        write_report(brief, product, public)
        rename_durably(folder.draft, folder.release)
    return Release(folder.release, product.statement, public, product.validated)


def _pins(wiring: Wiring, method: Method) -> dict[str, str]:
    origins = {
        "the starting weights": digest([*dict.fromkeys(o.sha256 for o in wiring.brief.origins)])
    }
    return wiring.pins() | method.workshop.pins() | method.pins() | origins


def _preview(wiring: Wiring, method: Method) -> Preview:
    config, folder = wiring.config, wiring.folder
    if folder.started:
        folder.check_pins(_pins(wiring, method))
    preview, notes = method.preview(), check_starts(wiring)
    if wiring.split == "train":
        notes += method.workshop.notes()
    if isinstance(method, Vote) and config.teachers.outside and not wiring.link:
        for name in wiring.brief.sizes:
            Voter(wiring.premises(name, Workers(1), method.request), method.request).check_outside()
    if preview.charge:
        notes += _spending(wiring, wiring.ledgers, *preview.charge)
    notes += preview.notes
    if wiring.split == "train" and wiring.home is folder:
        notes += _forecast(wiring, method)
    if scoring := wiring.validation_brief:
        later = Validation(scoring, {}).preview()
        if later.charge and not folder.started:  # A resumed run may have paid for it already.
            _spending(wiring, wiring.site_ledgers("validation"), *later.charge)
        preview, notes = replace(preview, stages=preview.stages + later.stages), notes + later.notes
    if parties := wiring.brief.parties:
        notes.append(
            f"The sum opens only if all {len(parties.sites)} sites answer. The guarantee trusts "
            f"that at most {parties.colluders} of them collude with the coordinator."
        )
        if parties.honest == 1:
            notes.append("With so few sites, each adds all the noise, as under trust: site.")
    if config.control:
        notes.append("This is a control: every patient's record is treated as empty.")
    if wiring.test_is_public and wiring.manifest.split("test"):
        notes.append("The test rows are public: their mean score will be released without noise.")
    if folder.started:
        notes.append("This resumes an unfinished run. Nothing is spent twice.")
    return replace(preview, notes=notes)


def _spending(
    wiring: Wiring, ledgers: Mapping[str, LedgerBinding], run: str, budget: Budget
) -> list[str]:
    """Refuse what a ledger would refuse, and say what its patients will have spent."""
    notes = []
    for ledger in ledgers.values():
        histories = ledger.account(run, budget, "").histories
        if ledger.patients and (wiring.has_patients or wiring.config.privacy.ledgers):
            total = max(history.spent for history in histories)
            notes.append(
                f"Ledger {ledger.path}: with this run, its patients will have spent up to epsilon "
                f"{total.epsilon:g} and delta {total.delta:g} in all."
            )
    return notes


def _forecast(wiring: Wiring, method: Method) -> list[str]:
    """Say what the study needs, and refuse it if a disk plainly lacks the room."""
    study, config = own_outline(wiring, method), wiring.config
    needs = needs_of(study, () if wiring.link else study.sites)
    scratch = scratch_of(wiring.folder.private, config.runtime.scratch)
    return describe(study, needs) + check_room(needs, wiring.folder.root, scratch)
