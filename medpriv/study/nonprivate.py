"""The reference: all sites' patients pooled, with no privacy."""

from medpriv.privacy.statement import nonprivate_statement
from medpriv.study.context import Context
from medpriv.study.method import Preview, Product


class NonPrivate:
    def __init__(self, context: Context) -> None:
        self.context = context

    def preview(self) -> Preview:
        steps = self.context.config.model.training.steps
        return Preview(
            [
                *self.context.pretraining_stage(),
                f"Pool all sites' patients and train for {steps} steps",
            ],
            notes=["No noise is added: the release will be marked NOT PRIVATE."],
        )

    def pins(self) -> dict[str, str]:
        return {}

    def ledger_names(self) -> list[str]:
        return []

    def run(self) -> Product:
        context, manifest = self.context, self.context.manifest
        scans = context.store(manifest.split("train"))
        model = context.train_model(scans, "Training", context.checkpoint())
        return Product(model, nonprivate_statement(context.sizes))
