"""PATE: a private vote labels public scans, and a student learns from them."""

from medpriv.federation.coordinator import merge_by_style
from medpriv.study.context import Context
from medpriv.study.method import Preview, Product
from medpriv.study.styles import Styles, style_folder, styles_stage, teach_styles
from medpriv.study.vote import Result, Vote


class Pate:
    def __init__(self, context: Context, vote: Vote | None = None) -> None:
        self.context, self.vote = context, vote or Vote(context)

    def preview(self) -> Preview:
        preview = self.vote.preview()
        preview.stages.extend(self.context.pretraining_stage())
        preview.stages.append(
            f"Train the student for {self.context.config.model.training.steps} steps"
        )
        preview.stages.extend(styles_stage(self.context))
        return preview

    def pins(self) -> dict[str, str]:
        return self.vote.pins()

    def ledger_names(self) -> list[str]:
        return self.vote.ledger_names()

    def run(self) -> Product:
        context, result = self.context, self.vote.run()
        painter = context.painter.taught_by(result.labelled) if context.painter else None
        inputs = (
            result.consensus.digest(),
            context.config.votes.digest(),
            str(context.config.model.largest_component),
        )
        student = context.train_model(
            result.labelled, "Student", context.checkpoint(*inputs), painter
        )
        self.vote.label_the_rest(student, context.folder.draft)
        return Product(student, result.statement, self._styles(result))

    def _styles(self, result: Result) -> Styles:
        if (count := self.context.config.styles) is None:
            return Styles()
        clustering, votes = merge_by_style(result.consensus, result.answers, count)
        folders = [style_folder(self.context, style) for style in range(len(votes))]
        labelled = map(list, map(self.vote.write_labels, votes, folders))
        styles = teach_styles(self.context, clustering, labelled)
        for student, folder in zip(styles.students, folders, strict=True):
            self.vote.label_the_rest(student, folder)
        return styles
