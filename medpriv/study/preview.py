"""Checking that a study can finish, and saying what it will do and cost."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from medpriv.coordinator.method import Coordinator, RoundsCoordinator
from medpriv.coordinator.release import CANNOT_TELL
from medpriv.models.known import FEWEST_SCANS
from medpriv.planning.forecast import describe, doubts
from medpriv.planning.method import Forecast, forecast_of
from medpriv.planning.work import needs_of
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.accounting import check_target
from medpriv.site.workers import Workers
from medpriv.study.inheritance import check_starts
from medpriv.study.room import check_room
from medpriv.study.run_folder import BACKBONE_PIN
from medpriv.study.sizing import own_sizes
from medpriv.study.wiring import Wiring
from medpriv.support.scratch import scratch_of
from medpriv.support.spec import digest


@dataclass(frozen=True)
class Preview:
    """What a run will do and cost, for people to read."""

    stages: list[str]
    #: One row per site, by column heading.
    sites: list[dict[str, str]]
    notes: list[str]
    #: Those of the notes that follow from public numbers, and cast doubt on the study's use.
    warnings: list[str]


def pins_of(wiring: Wiring, coordinator: Coordinator) -> dict[str, str]:
    origins = digest([*dict.fromkeys(origin.sha256 for origin in wiring.public.origins)])
    own = coordinator.maker.pins() | coordinator.pins()
    if backbone := wiring.public.backbone_sha256:
        own[BACKBONE_PIN] = backbone
    if wiring.link:  # The sites consent to it.
        own["the study's name, purpose, approval or recipients"] = wiring.config.study.digest()
    return wiring.pins() | own | {"the starting weights": origins}


def preview(wiring: Wiring, coordinator: Coordinator) -> Preview:
    config, folder, study, rows = wiring.config, wiring.folder, wiring.public, []
    if config.record.is_private:
        check_target(config.privacy.epsilon, config.privacy.delta, sum(study.sizes.values()))
    if folder.started:
        folder.check_pins(pins_of(wiring, coordinator))
    stages, notes = coordinator.stages(), check_starts(wiring) + coordinator.notes()
    forecast = forecast_of(own_sizes(wiring, coordinator))
    if isinstance(coordinator, RoundsCoordinator) and "forecast" not in config.record.parts:
        forecast.request = coordinator.request
    if config.own.outside and not wiring.link:
        _check_outside(wiring, coordinator)
    if config.record.is_private:
        for ledger in (own_ledgers := wiring.private_ledgers())[:1]:
            with ledger.view() as view:  # An account checks only its own site's patients.
                view.require_distinct([each for own in own_ledgers for each in own.patients])
        # A new run is in no ledger yet, so its request need not be worked out.
        run = coordinator.run_id if folder.started else study.id
        notes += _spending(wiring, wiring.charged, run, forecast)
        own = {"First noise multiplier": f"{forecast.noise().multiplier:.3g}"}
        own |= {"Epsilon": f"{config.privacy.epsilon:g}", "Delta": f"{config.privacy.delta:g}"}
        sites = forecast.study.trained_at.items()
        rows = [{"Site": site, "Patients": str(patients), **own} for site, patients in sites]
    if wiring.split == "train" and not wiring.earlier:
        needs = needs_of(forecast, () if wiring.link else study.sizes)
        scratch = scratch_of(folder.private, config.runtime.scratch)
        notes += describe(forecast, needs) + check_room(needs, folder.root, scratch)
    if scored := wiring.validation:
        later = scored.recipe.method.load("coordinator")(scored, {})
        check_target(config.privacy.epsilon, config.privacy.delta, sum(scored.sizes.values()))
        if not folder.started:  # A resumed run may have paid for it already.
            ledgers = wiring.ledgers["validation"]
            _spending(wiring, ledgers, study.id, forecast_of(own_sizes(wiring, later)))
        stages, notes = stages + later.stages(), notes + later.notes()
    return Preview(stages, rows, notes + _remarks(wiring), doubts(forecast))


def _check_outside(wiring: Wiring, coordinator: Any) -> None:
    """One site's faulty files must not be found after the others have spent."""
    request, half = coordinator.request, wiring.config.record.load("site")
    setup = coordinator.begin(stage := request.stages()[0], {})[1]
    for name in wiring.public.sizes:
        half(request, wiring.site_data(name, "train", Workers(1))).check(stage, setup)


def _spending(
    wiring: Wiring, ledgers: Mapping[str, LedgerBinding], run: str, forecast: Forecast
) -> list[str]:
    """Refuse what a ledger would refuse, and say what its patients will have spent."""
    notes = []
    for ledger in ledgers.values():
        histories = ledger.account(run, forecast.budget, "").histories
        if ledger.patients and (wiring.has_patients or wiring.config.privacy.ledgers):
            total = max(history.spent for history in histories)
            notes.append(
                f"Ledger {ledger.path}: with this run, its patients will have spent up to epsilon "
                f"{total.epsilon:g} and delta {total.delta:g} in all."
            )
    return notes


def _remarks(wiring: Wiring) -> list[str]:
    notes = []
    if parties := wiring.public.parties:
        notes.append(
            f"The sum opens only if all {len(parties.sites)} sites answer. The guarantee trusts "
            f"that at most {parties.colluders} of them collude with the coordinator."
        )
        if parties.honest == 1:
            notes.append("With so few sites, each adds all the noise, as under trust: site.")
    if wiring.config.record.split == "train" and len(wiring.public.images) < FEWEST_SCANS:
        notes.append(CANNOT_TELL)
    if wiring.config.control:
        notes.append("This is a control: every patient's record is treated as empty.")
    if wiring.test_is_public and wiring.manifest.split("test"):
        notes.append("The test rows are public: their mean score will be released without noise.")
    if wiring.folder.started:
        notes.append("This resumes an unfinished run. Nothing is spent twice.")
    return notes
