"""PATE: a private vote labels public scans, and a student learns from them."""

from medpriv.study.context import Context
from medpriv.study.method import Preview, Product
from medpriv.study.vote import Vote


class Pate:
    def __init__(self, context: Context, vote: Vote | None = None) -> None:
        self.context, self.vote = context, vote or Vote(context)

    def preview(self) -> Preview:
        preview = self.vote.preview()
        preview.stages.extend(self.context.pretraining_stage())
        preview.stages.append(
            f"Train the student for {self.context.config.model.training.steps} steps"
        )
        return preview

    def pins(self) -> dict[str, str]:
        return self.vote.pins()

    def ledger_names(self) -> list[str]:
        return self.vote.ledger_names()

    def run(self) -> Product:
        context, result = self.context, self.vote.run()
        painter = context.painter.taught_by(result.labelled) if context.painter else None
        inputs = (
            result.digest,
            context.config.votes.digest(),
            str(context.config.model.largest_component),
        )
        student = context.train_model(
            result.labelled, "Student", context.checkpoint(*inputs), painter
        )
        self.vote.label_the_rest(student)
        return Product(student, result.statement)
