"""What a study owes for weights and labels that medpriv made, and what it leaves to others."""

from contextlib import suppress
from pathlib import Path

import torch

from medpriv.coordinator.method import Product
from medpriv.models.loading import load_model, provenance_of
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.ledger import POOLED, ledgers_in
from medpriv.privacy.provenance import Provenance, refuse_adapted, weight_marks
from medpriv.privacy.register import standing_register
from medpriv.study.config import StudyConfig
from medpriv.study.config_file import load_config
from medpriv.study.consent import counted
from medpriv.study.run_folder import RunFolder, began_early
from medpriv.study.wiring import Wiring
from medpriv.support.errors import MedprivError
from medpriv.support.progress import no_progress
from medpriv.volumes.formats import read_volume
from medpriv.volumes.identities import telling_marks
from medpriv.volumes.manifest import read_manifest


def check_starts(wiring: Wiring) -> list[str]:
    """Refuse a start that would make the stated epsilon false. Return notes."""
    public = wiring.public
    if wiring.starts:  # Also where no ledger is charged, as by a coordinator or a control.
        standing_register().require_not_set_aside(wiring.starts)
    sources = {str(start.file): start.made_by for start in public.starts.values()}
    sources |= {name: made_by for name, (_, made_by) in public.borrowed.items()}
    for source, made_by in sources.items():
        refuse_adapted(source, made_by)
    for folder in wiring.config.validation.models:  # It would go to the sites, and its score out.
        refuse_adapted(folder, [provenance_of(folder)])
    if not wiring.config.record.is_private:
        return []
    for source, made_by in sources.items():
        studies = [each.study for each in made_by if not each.private]
        for ledger in wiring.private_ledgers() or [public.aggregator]:  # A coordinator has none.
            ledger.require_unexposed(source, studies, wiring.config.privacy.weights_are_public)
    if not (earlier := public.inherited):
        return []
    return [
        f"What this study starts from has cost epsilon {earlier.epsilon:g} and delta "
        f"{earlier.delta:g}. That is added for every patient whose record does not hold it yet."
    ]


def take_up_starts(config: StudyConfig) -> None:
    """Record the runs whose folders still lie around the starting weights."""
    for path in filter(None, (config.model.weights, *config.own.starts.values())):
        for folder in {path, path.resolve(), *path.parents[:4], *path.resolve().parents[:4]}:
            with suppress(MedprivError, OSError):  # Most are no run, or have lost their scans.
                take_up(folder)


def take_up(run: Path) -> None:
    """Record a run folder that another home or an earlier release made."""
    register, folder = standing_register(), RunFolder(run, finished=True)
    config = load_config(folder.private / "config.yaml")
    if not (cases := config.data.cases) or config.control:
        return
    register.read(ledgers_in(config.privacy.ledgers or folder.private / "ledgers"))
    # Its manifest may list other patients by now, so what is on record is not worked out again.
    is_known = any(entry.run.about.get("study") == folder.study for entry in register.entries)
    if is_known and not began_early(folder.private):
        return
    manifest = config.data.declared(read_manifest(cases, sequences=config.data.channels))
    manifest = counted(config, manifest, folder)
    survey = config.data.survey(manifest, no_progress).require_sound()
    wiring = Wiring(config, manifest, survey, folder, run)
    for exposure in wiring.exposures():
        exposure.reserve()
    for ledger in wiring.private_ledgers():
        ledger.adopt()
    if (pooled := folder.private / f"ledgers/{POOLED}.ledger").exists():
        people = [each for own in wiring.ledgers["train"].values() for each in own.patients]
        LedgerBinding(pooled, patients=people, whole_folder=False).adopt()
    # An old model does not name its run, so that run's own patients would pay for it again. One
    # that had a start, or frozen layers, is more than its run's own work and stays as it is.
    model, has_start = folder.release / "model", config.model.weights or config.own.starts
    if (
        began_early(folder.private)
        and model.is_dir()
        and not (has_start or config.model.training.freeze)
    ):
        made, parts = provenance_of(model), load_model(model).networks()
        marks = weight_marks(each for part, _ in parts for each in part.network.parameters())
        if not register.recognise(marks):
            named = {"study": folder.run_id, "includes": (made.study,)}
            register.note_product(marks, made.model_copy(update=named))


def note_products(
    wiring: Wiring, product: Product, made: Provenance, start: dict[str, torch.Tensor]
) -> None:
    """Record the release's weights and labels, so that a copy of them brings their cost."""
    models = [*filter(None, [product.model]), *product.styles.students]
    networks = [part.network for model in models for part, _ in model.networks()]
    marks = weight_marks(weight for each in networks for weight in each.state_dict().values())
    owed = {origin.of for origin in wiring.public.origins if origin.epsilon}
    if "model" in owed:  # Pretraining passes a cost on, to weights that are not yet on record.
        start = dict(given.tensors) if (given := wiring.public.starts.get("model")) else {}
    marks -= weight_marks(start.values())  # Layers that were not trained are no patient's.
    for path in Path(wiring.folder.draft).rglob("*.nii.gz"):
        values, grid = read_volume(path)
        marks |= telling_marks(values[..., 0], grid)
    # A run without patients leaves no record, unless it passes on what others have spent.
    (standing_register() if owed else wiring.register).note_product(marks, made)
