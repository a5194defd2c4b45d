"""Having the pooled site train the model without noise."""

from medpriv.coordinator.method import Coordinator, Product
from medpriv.coordinator.settings import POOLED_SITE
from medpriv.privacy.statement import Statement
from medpriv.rounds.plan import TrainingRequest


class Plain(Coordinator):
    """Its release is marked as not private."""

    def stages(self) -> list[str]:
        stage = f"Pool all sites' patients and train for {self.recipe.model.training.steps} steps"
        return [*self.maker.pretraining_stage(), stage]

    def notes(self) -> list[str]:
        return [
            *super().notes(),
            "No noise is added: the release will be marked NOT PRIVATE, and no later run on this "
            "machine can protect these patients unless this one is set aside.",
        ]

    def pins(self) -> dict[str, str]:
        return {}

    def run(self) -> tuple[Product, Statement]:
        study, maker, model = self.study, self.maker, self.maker.new_model()
        request = TrainingRequest(**study.terms, **maker.training_terms())
        site = study.local_site(POOLED_SITE, request)
        site.train(model.network, maker.tensors, maker.digest(), maker.seed)
        return Product(model), Statement.without_privacy(study.sizes)
