"""A study from its config to its release."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from medpriv.coordinator.method import Product
from medpriv.coordinator.public import PublicStudy
from medpriv.coordinator.release import backbone_of, write_models, write_report
from medpriv.models.loading import load_model
from medpriv.models.model import Segmenter
from medpriv.privacy.ledger import AGGREGATOR
from medpriv.privacy.statement import Statement
from medpriv.report.scores import NoisyScore, Score
from medpriv.report.wording import POOLED
from medpriv.study.config_file import dump_config
from medpriv.study.inheritance import note_products
from medpriv.study.preview import Preview, pins_of, preview
from medpriv.study.run_folder import RunFolder, began_early
from medpriv.study.scores import write_scores
from medpriv.study.setups import Setup
from medpriv.study.wiring import Wiring
from medpriv.support.devices import pick_device
from medpriv.support.errors import MedprivError
from medpriv.support.files import rename_durably, write_atomically
from medpriv.support.progress import Progress, no_progress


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
        return preview(*setup.prepare(RunFolder(setup.config.output), Path(scratch), progress))


def run_setup(
    setup: Setup,
    progress: Progress = no_progress,
    announce: Callable[[Preview], None] = lambda preview: None,
) -> Release:
    """Start or resume a study. ``announce`` is called when all checks have passed."""
    config, folder = setup.config, RunFolder(setup.config.output, disk=setup.config.runtime.scratch)
    with folder.locked():
        wiring, coordinator = setup.prepare(folder, folder.scratch, progress)
        announce(seen := preview(wiring, coordinator))
        coordinator.warnings = seen.warnings
        pins, study = pins_of(wiring, coordinator), wiring.public
        ledgers = wiring.charged | (wiring.ledgers["validation"] if wiring.validation else {})
        if config.privacy.trust == "aggregator":
            ledgers[AGGREGATOR] = study.aggregator
        ledger_ids = {name: ledger.open().id for name, ledger in ledgers.items()}
        write_atomically(folder.private / "config.yaml", dump_config(config))
        folder.start(pins, ledger_ids)
        for ledger in wiring.private_ledgers() if began_early(folder.private) else ():
            ledger.adopt()  # If it has spent all, no charge will list its patients.
        for exposure in wiring.exposures():
            exposure.reserve()
        product, statement = coordinator.run()
        statement = _completed(statement, wiring, product)
        write_models(study, product, statement)
        start = coordinator.maker.starting_weights if product.model else {}
        note_products(wiring, product, statement.provenance, start)
        scores = write_scores(wiring, product)
        if wiring.validation and product.model:
            # Last, so that nothing is left that could fail and have it asked again.
            scored, statement = _validated(wiring.validation, product.model, statement)
            product = replace(product, validated=scored.validated)
        public = scores if wiring.test_is_public else {}
        write_report(study, product, statement, public)
        rename_durably(folder.draft, folder.release)
    return Release(folder.release, statement, public, product.validated)


def _completed(statement: Statement, wiring: Wiring, product: Product) -> Statement:
    config, study, method = wiring.config, wiring.public, wiring.config.record
    missing = sorted(study.sizes.keys() - {*statement.sites, *statement.validation})
    whole = replace(
        statement,
        method=method.name,
        how=method.how,
        sent=(POOLED if config.own.is_pooled else method.sent,),
        backbone=backbone_of(study, product.model),
        origins=study.origins,
        study=study.id if wiring.has_patients else None,
        run_budget=(config.privacy.epsilon, config.privacy.delta),
        control=config.control,
        one_machine=wiring.one_machine,
        missing_sites=tuple(missing) if wiring.link else None,
    )
    whole = replace(whole, **product.stated)
    return replace(whole, taught=False) if config.control else whole


def _validated(study: PublicStudy, model: Segmenter, own: Statement) -> tuple[Product, Statement]:
    """Score a study's model, and return a statement that covers that too."""
    scoring = study.recipe.method.load("coordinator")(study, {"This model": model})
    asked, request = study.folder / "validation.asked", scoring.run_id.encode()
    if asked.exists() and asked.read_bytes() != request:
        raise MedprivError(
            "This run has already asked for a validation of another model. Restore the settings "
            f"that it had then. Or delete {asked}, and the validation patients spend epsilon "
            f"{study.recipe.epsilon:g} again."
        )
    write_atomically(asked, request)
    product, stated = scoring.run()
    absent = (f"{site} (validation)" for site in sorted(study.sizes.keys() - stated.validation))
    return product, replace(
        own,
        validation=stated.validation,
        insecure_noise=own.insecure_noise or stated.insecure_noise,
        sent=(*own.sent, study.recipe.method.sent),
        missing_sites=None if own.missing_sites is None else (*own.missing_sites, *absent),
    )
