"""Asking the sites how well models do on their validation patients."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from medpriv.coordinator.method import Product, RoundsCoordinator
from medpriv.coordinator.public import PublicStudy
from medpriv.methods.validation.request import Candidate, ValidationRequest
from medpriv.models.loading import load_model, provenance_of
from medpriv.models.model import Segmenter
from medpriv.report.scores import NoisyScore
from medpriv.rounds.halves import NoisySum
from medpriv.rounds.messages import Tensors
from medpriv.rounds.plan import Stage
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_json

FORMAT = 1
_MODELS_LIMIT = (
    "This covers only the validation patients. The scores and hashes here also depend on the "
    "models' training patients, who have each model's own guarantee, or none if it is not private."
)


class Validation(RoundsCoordinator[ValidationRequest]):
    """Scores a few models on one budget. The study's sizes count validation patients."""

    def __init__(self, study: PublicStudy, models: Mapping[str, Segmenter] | None = None) -> None:
        """Without ``models``, which are given by name, the config's folders are loaded."""
        super().__init__(study)
        folders = enumerate(self.recipe.validation.models, 1)
        if models is None:
            models = {f"{n}. {_name_of(folder)}": load_model(folder) for n, folder in folders}
        self.models = models
        for name, model in models.items():
            if not study.task.is_like(task := model.spec.task):
                raise MedprivError(
                    f"Model {name} takes {', '.join(task.channels)} and draws "
                    f"{', '.join(task.classes)}. Set data.channels and data.classes to match."
                )

    def settings(self) -> dict[str, Any]:
        candidates = list(map(Candidate.of, self.models.values()))
        return {"sites": sorted(self.study.sizes), "candidates": candidates}

    def stages(self) -> list[str]:
        """A study's own model, which is yet to be trained, counts as one."""
        count, noise = len(self.models) or 1, self.study.who_adds_noise
        return [f"Score {count} model(s) on the validation patients; {noise}"]

    def notes(self) -> list[str]:
        study, recipe = self.study, self.recipe
        noise = recipe.noise_on_mean(study.sizes) * (len(self.models) or 1) ** 0.5 / 2
        notes = [f"Noise on the validation patients' mean Dice: {noise:.3g}."]
        notes += [
            f"Warning: {folder} is NOT PRIVATE. It is sent to every site, and its score may reveal "
            "something of its training patients."
            for folder in recipe.validation.models
            if not provenance_of(folder).private
        ]
        if study.parties and len(study.sizes) < len(study.roster.sites):
            notes.append(f"Each validating site's policy.min_sites must allow {len(study.sizes)}.")
        return notes

    def begin(self, stage: Stage, state: Tensors) -> tuple[Tensors, Tensors]:
        return state, self.request.setup_of(list(self.models.values()))

    def finish(self, state: Tensors) -> Product:
        votes, scale = NoisySum.from_state(state), self.request.vote_scale
        means = (votes.mean.view(len(self.models), -1) / scale + 0.5).tolist()
        patients, noise, scores = round(votes.count), votes.noise_on_mean / scale, []
        for (name, model), row in zip(self.models.items(), means, strict=True):
            by_class = dict(zip(self.study.task.classes, row, strict=True))
            scores.append(NoisyScore(name, model.digest(), patients, by_class, noise))
        content = {"format": FORMAT, **scores[0].to_json(), "models": [s.to_json() for s in scores]}
        write_json(self.study.draft / "validation.json", content)
        return Product(validated=scores, stated={"limits": (_MODELS_LIMIT,)})


def _name_of(folder: Path) -> str:
    """Name a model after its run, without the rest of its path."""
    return next(part for part in reversed(folder.parts) if part not in ("model", "release"))
