"""Having one site train the whole model by DP-SGD, or each site a model of its own."""

from medpriv.coordinator.method import Coordinator, Product
from medpriv.coordinator.styles import styles_of_models, styles_stage
from medpriv.methods.dpsgd.request import DpsgdRequest
from medpriv.models.model import AveragedModel
from medpriv.privacy.statement import Statement
from medpriv.support.names import file_name

_POOLED_NOTE = (
    "All train rows are treated as one site: whoever runs the study sees every site's scans. The "
    "guarantee covers the release, not that person."
)


class Dpsgd(Coordinator):
    """DP-SGD on the pooled patients, or at each site."""

    def stages(self) -> list[str]:
        recipe, steps = self.recipe, self.recipe.model.training.steps
        where = "one model on all patients" if recipe.is_pooled else "one model at each site"
        stage = f"Train {where} for {steps} private steps ({recipe.own.dpsgd.schedule} schedule)"
        later = [*self.maker.choice_stage(), *styles_stage(self.study)]
        return [*self.maker.pretraining_stage(), stage, *later]

    def notes(self) -> list[str]:
        return super().notes() + [_POOLED_NOTE] * self.recipe.is_pooled

    def pins(self) -> dict[str, str]:
        return {"dpsgd": self.recipe.own.dpsgd.digest(), **self.maker.training_pin()}

    def run(self) -> tuple[Product, Statement]:
        study, maker, own = self.study, self.maker, self.recipe.own.dpsgd
        request = DpsgdRequest(**study.terms, **maker.training_terms(), dpsgd=own)
        models, sites, taught = {}, {}, []
        for name in self.recipe.trained_at(study.sizes):
            models[name] = model = maker.new_model()
            site = study.local_site(name, request)
            sites[name], is_better = site.train(model.network, maker.tensors, maker.digest())
            taught.append(is_better)
        stated = {"taught": any(taught) if request.choice_share else None}
        if self.recipe.is_pooled:
            return Product(model, stated=stated), Statement(sites, (_POOLED_NOTE,))
        weights = [site.patients for site in sites.values()]
        averaged = AveragedModel([*models.values()], weights, list(map(file_name, sites)))
        return Product(averaged, styles_of_models(maker, models), stated=stated), Statement(sites)
