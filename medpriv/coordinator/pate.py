"""PATE: a private vote labels public scans, and a student learns from them."""

from dataclasses import replace

from medpriv.coordinator.brief import Brief
from medpriv.coordinator.merging import merge_by_style
from medpriv.coordinator.method import Preview, Product
from medpriv.coordinator.release import naming_backbone
from medpriv.coordinator.styles import Styles, style_folder, styles_stage, teach_styles
from medpriv.coordinator.vote import Outcome, Vote
from medpriv.coordinator.workshop import Workshop
from medpriv.models.model import Segmenter


class Pate(Vote):
    """Holds a vote, and trains a student on its labels."""

    def preview(self) -> Preview:
        preview = super().preview()
        student = f"Train the student for {self.recipe.model.training.steps} steps"
        if self.recipe.model.backbone:
            student = "Point the student's head along the labelled lesions"
        later = [*self.workshop.pretraining_stage(), student, *styles_stage(self.brief)]
        return replace(preview, stages=[*preview.stages, *later])

    def run(self) -> Product:
        recipe, outcome = self.recipe, self.vote()
        inputs = outcome.consensus.digest(), recipe.votes.digest()
        student = self.workshop.train_student(
            outcome.labelled, "Student", *inputs, str(recipe.model.largest_component)
        )
        self.label_the_rest(student, self.brief.draft)
        return Product(student, outcome.statement, self._styles(outcome))

    def _styles(self, outcome: Outcome) -> Styles:
        if (count := self.recipe.styles) is None:
            return Styles()
        clustering, votes = merge_by_style(outcome.consensus, outcome.answers, count)
        folders = [style_folder(self.brief, style) for style in range(len(votes))]
        labelled = map(list, map(self.write_labels, votes, folders))
        styles = teach_styles(self.workshop, clustering, labelled)
        for student, folder in zip(styles.students, folders, strict=True):
            self.label_the_rest(student, folder)
        return styles


class LaterVote(Vote):
    """Has a finished study's teachers label more public scans."""

    def __init__(self, brief: Brief, study: str, model: Segmenter) -> None:
        super().__init__(brief)
        self._study, self._model = study, model
        self.workshop = Workshop(brief)  # No model is made, so no backbone is fitted.

    def preview(self) -> Preview:
        preview = super().preview()
        note = "The scans must be public: their labels are not protected against them."
        return replace(preview, notes=[*preview.notes, note])

    def pins(self) -> dict[str, str]:
        return super().pins() | {"the study": self._study}

    def run(self) -> Product:
        statement = self.vote().statement
        self.label_the_rest(self._model, self.brief.draft)
        return Product(None, naming_backbone(self.brief, statement, self._model))
