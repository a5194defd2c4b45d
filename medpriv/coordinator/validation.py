"""Asking the sites how well models do on their validation patients."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from medpriv.coordinator.brief import Brief
from medpriv.coordinator.merging import Consensus, collect_votes, merge_answers
from medpriv.coordinator.method import Method, Preview, Product
from medpriv.coordinator.workshop import Workshop
from medpriv.models.model import Segmenter, load_model, read_model_json
from medpriv.privacy.statement import Statement
from medpriv.protocol.probe import probe_plan
from medpriv.protocol.validation import Candidate, ValidationRequest
from medpriv.report.scores import NoisyScore
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically, write_json

FORMAT = 1
_MODELS_LIMIT = (
    "This covers only the validation patients. The scores and hashes here also depend on the "
    "models' training patients, who have each model's own guarantee, or none if it is not private."
)


class Validation(Method):
    """Scores a few models on one budget. The brief's sizes count validation patients."""

    def __init__(self, brief: Brief, models: Mapping[str, Segmenter] | None = None) -> None:
        """Without ``models``, which are given by name, the config's folders are loaded."""
        super().__init__(brief)
        self.workshop = Workshop(brief)  # No model is made, so no backbone is fitted.
        folders = enumerate(self.recipe.validation.models, 1)
        if models is None:
            models = {f"{n}. {_name_of(folder)}": load_model(folder) for n, folder in folders}
        self.models = models
        for name, model in models.items():
            if not brief.task.is_like(task := model.spec.task):
                raise MedprivError(
                    f"Model {name} takes {', '.join(task.channels)} and draws "
                    f"{', '.join(task.classes)}. Set data.channels and data.classes to match."
                )

    @cached_property
    def request(self) -> ValidationRequest:
        return ValidationRequest(
            study=self.brief.study,
            task=self.brief.task,
            sites=sorted(self.brief.sizes),
            candidates=list(map(Candidate.of, self.models.values())),
            epsilon=self.recipe.epsilon,
            delta=self.recipe.delta,
            trust=self.recipe.trust,
            parties=self.brief.parties,
            inherited=self.brief.inherited,
        )

    def preview(self) -> Preview:
        """A study's own model, which is yet to be trained, counts as one."""
        brief, recipe, count = self.brief, self.recipe, len(self.models) or 1
        plans = [probe_plan(size, recipe.epsilon, recipe.delta) for size in brief.sizes.values()]
        stage = f"Score {count} model(s) on the validation patients; {brief.who_adds_noise}"
        noise = brief.noise_on_mean(plans) * count**0.5 / 2
        note = f"Noise on the validation patients' mean Dice: {noise:.3g}."
        notes = [note]
        for folder in recipe.validation.models:
            if not read_model_json(folder / "model.json")["privacy"].get("private"):
                notes.append(
                    f"Warning: {folder} is NOT PRIVATE. It is sent to every site, and its score "
                    "may reveal something of its training patients."
                )
        if brief.parties and brief.roster and len(brief.sizes) < len(brief.roster.sites):
            notes.append(f"Each validating site's policy.min_sites must allow {len(brief.sizes)}.")
        rows = [self.row(site, patients, {}) for site, patients in brief.sizes.items()]
        run = self.request.digest() if brief.is_resumed and self.models else brief.study
        return Preview([stage], rows, notes, (run, plans[0].budget))

    def pins(self) -> dict[str, str]:
        return {"the request to the sites": self.request.digest()}

    def run(self) -> Product:
        brief, request = self.brief, self.request
        packed = request.pack(list(self.models.values()))
        answers = collect_votes(brief.link, request, packed, brief.sizes)
        ledger = brief.aggregator if request.trust == "aggregator" else None
        consensus = merge_answers(request, answers, ledger)
        scores = noisy_scores(request, consensus, {n: m.digest() for n, m in self.models.items()})
        content = {"format": FORMAT, **scores[0].to_json(), "models": [s.to_json() for s in scores]}
        write_json(brief.draft / "validation.json", content)
        sites, insecure = consensus.statement.sites, consensus.statement.insecure_noise
        statement = Statement({}, (_MODELS_LIMIT,), validation=sites, insecure_noise=insecure)
        return Product(None, statement, validated=scores)


def validated(product: Product, brief: Brief) -> Product:
    """Return a study's product with its model's score, and a statement that covers that too."""
    assert product.model is not None
    validation = Validation(brief, {"This model": product.model})
    asked, request = brief.folder / "validation.asked", validation.request.digest().encode()
    if asked.exists() and asked.read_bytes() != request:
        raise MedprivError(
            "This run has already asked for a validation of another model. Restore the settings "
            f"that it had then. Or delete {asked}, and the validation patients spend epsilon "
            f"{brief.recipe.epsilon:g} again."
        )
    write_atomically(asked, request)
    scored, own = validation.run(), product.statement
    insecure = own.insecure_noise or scored.statement.insecure_noise
    statement = replace(own, validation=scored.statement.validation, insecure_noise=insecure)
    if own.missing_sites is not None:
        absent = sorted(brief.sizes.keys() - statement.validation.keys())
        missing = (*own.missing_sites, *(f"{site} (validation)" for site in absent))
        statement = replace(statement, missing_sites=missing)
    return replace(product, statement=statement, validated=scored.validated)


def noisy_scores(
    request: ValidationRequest, consensus: Consensus, hashes: Mapping[str, str]
) -> list[NoisyScore]:
    """Turn the mean vote back into each model's Dice. ``hashes`` is by the models' names."""
    patients = sum(site.patients for site in consensus.statement.sites.values())
    means = (consensus.codes.view(len(hashes), -1) / request.vote_scale + 0.5).tolist()
    noise = consensus.noise / request.vote_scale
    return [
        NoisyScore(name, sha256, patients, dict(zip(request.task.classes, row, strict=True)), noise)
        for (name, sha256), row in zip(hashes.items(), means, strict=True)
    ]


def _name_of(folder: Path) -> str:
    """Name a model after its run, without the rest of its path."""
    return next(part for part in reversed(folder.parts) if part not in ("model", "release"))
