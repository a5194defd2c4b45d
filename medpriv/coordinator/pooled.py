"""Having one site train the whole model, by DP-SGD or without privacy.

That site holds everyone's patients, unless each hospital trains a model of its own.
"""

from medpriv.coordinator.links import gather
from medpriv.coordinator.method import Method, Preview, Product
from medpriv.coordinator.settings import POOLED_SITE
from medpriv.coordinator.styles import styles_of_models, styles_stage
from medpriv.dpsgd.schedules import make_schedule
from medpriv.models.model import AveragedModel, Model
from medpriv.privacy.budget import FixedPlan
from medpriv.privacy.statement import Statement
from medpriv.privacy.tables import Position
from medpriv.protocol.messages import STATEMENT_BYTES
from medpriv.protocol.pooled import MODEL, MODEL_REQUEST, ModelAnswer, ModelRequest, weights_in
from medpriv.protocol.wire import Message, pack
from medpriv.support.names import file_name

_POOLED_NOTE = (
    "All train rows are treated as one site: whoever runs the study sees every site's scans. The "
    "guarantee covers the release, not that person."
)


class NonPrivate(Method):
    """The reference: all patients pooled, with no noise."""

    def preview(self) -> Preview:
        stage = f"Pool all sites' patients and train for {self.recipe.model.training.steps} steps"
        note = "No noise is added: the release will be marked NOT PRIVATE."
        return Preview([*self.workshop.pretraining_stage(), stage], notes=[note])

    def pins(self) -> dict[str, str]:
        return {}

    def run(self) -> Product:
        ((_, model),) = _ask(self, [POOLED_SITE])
        return Product(model, Statement.without_privacy(self.brief.sizes))


class Dpsgd(Method):
    """DP-SGD on the pooled patients, or at each site."""

    @property
    def _sizes(self) -> dict[str, int]:
        sizes = dict(self.brief.sizes)
        return {POOLED_SITE: sum(sizes.values())} if self.recipe.is_pooled else sizes

    def preview(self) -> Preview:
        recipe, steps = self.recipe, self.recipe.model.training.steps
        plan = recipe.dpsgd.plan(recipe.epsilon, recipe.delta, steps, sum(self._sizes.values()))
        schedule, notes = make_schedule(plan), []
        if not isinstance(schedule.budget, FixedPlan):
            notes.append("Later noise levels follow the private gradient norm.")
        if recipe.is_pooled:
            notes.append(_POOLED_NOTE)
        where = "one model on all patients" if recipe.is_pooled else "one model at each site"
        stage = (
            f"Train {where} for {steps} private steps "
            f"({recipe.dpsgd.schedule} schedule, {schedule.budget.accounting} accounting)"
        )
        noise = {"First noise multiplier": f"{schedule.multiplier(Position(), 1):.3g}"}
        rows = [
            self.row(site, count, {"Patients a step": f"{plan.rate * count:.3g}", **noise})
            for site, count in self._sizes.items()
        ]
        stages = [*self.workshop.pretraining_stage(), stage, *styles_stage(self.brief)]
        return Preview(stages, rows, notes, (self.brief.study, schedule.budget))

    def pins(self) -> dict[str, str]:
        return {"dpsgd": self.recipe.dpsgd.digest(), **self.workshop.training_pin()}

    def run(self) -> Product:
        trained = _ask(self, list(self._sizes))
        sites = {answer.site: answer.statement for answer, _ in trained if answer.statement}
        assert len(sites) == len(trained)
        models = [model for _, model in trained]
        if self.recipe.is_pooled:
            return Product(models[0], Statement(sites, (_POOLED_NOTE,)))
        weights = [site.patients for site in sites.values()]
        styles = styles_of_models(self.workshop, dict(zip(sites, models, strict=True)))
        averaged = AveragedModel(models, weights, [file_name(site) for site in sites])
        return Product(averaged, Statement(sites), styles)


def _ask(method: Method, sites: list[str]) -> list[tuple[ModelAnswer, Model]]:
    brief, recipe, workshop = method.brief, method.recipe, method.workshop
    request = ModelRequest(
        study=brief.study,
        task=brief.task,
        network=workshop.network,
        training=workshop.training,
        features=workshop.feature_spec,
        dpsgd=recipe.dpsgd if recipe.method == "dpsgd" else None,
        epsilon=recipe.epsilon,
        delta=recipe.delta,
        seed=workshop.seed,
        recipe=workshop.digest(),
    )
    models: dict[str, Model] = {}

    def read(message: Message) -> ModelAnswer:
        (answer := message.read(MODEL, ModelAnswer)).require_request(request.digest())
        model = models[answer.site] = workshop.new_model()
        model.network.load_state_dict(weights_in(message, model.network))
        return answer

    content = pack(MODEL_REQUEST, request, workshop.starting_weights | workshop.tensors)
    answers = gather(brief.link, content, sites, read, len(content) + STATEMENT_BYTES)
    return [(answer, models[answer.site]) for answer, _ in answers]
