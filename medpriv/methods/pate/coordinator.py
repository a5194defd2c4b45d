"""What the coordinator makes of a vote: labels, and a student that learns from them."""

import hashlib
from functools import partial

from medpriv.coordinator.maker import ModelMaker
from medpriv.coordinator.method import Product
from medpriv.coordinator.public import PublicStudy
from medpriv.coordinator.release import backbone_of
from medpriv.coordinator.site_styles import means_by_style
from medpriv.coordinator.styles import Styles, style_folder, styles_stage, teach_styles
from medpriv.methods.pate.vote import Vote
from medpriv.models.model import Segmenter
from medpriv.rounds.halves import NoisySum
from medpriv.rounds.messages import Tensors


class Pate(Vote):
    """Holds a vote, and trains a student on its labels."""

    def stages(self) -> list[str]:
        student = f"Train the student for {self.recipe.model.training.steps} steps"
        if self.recipe.model.backbone:
            student = "Point the student's head along the labelled lesions"
        later = [*self.maker.pretraining_stage(), student, *styles_stage(self.study)]
        return [*super().stages(), *later]

    def notes(self) -> list[str]:
        return self.maker.notes() + super().notes()

    def finish(self, state: Tensors) -> Product:
        maker, votes, start = self.maker, NoisySum.from_state(state), self.maker.start()
        labelled, taught = self.labels.of_the_voted(
            votes, self.study.draft, start, trained=maker.is_trained
        )
        codes = hashlib.sha256(votes.mean.numpy().data).hexdigest()
        inputs = codes, self.own.votes.digest(), str(self.recipe.model.largest_component)
        student = maker.train_student(labelled, "Student", *inputs, *["empty"] * (not taught))
        self.labels.of_the_rest(student if taught else start, self.study.draft)
        return Product(student, self._styles(votes), stated=self.stated(taught=taught))

    def _styles(self, votes: NoisySum) -> Styles:
        if (count := self.recipe.styles) is None:
            return Styles()
        maker, start = self.maker, self.maker.start()
        clustering, means = means_by_style(votes, count)
        folders = [style_folder(self.study, style) for style in range(len(means))]
        label = partial(self.labels.of_the_voted, start=start, trained=maker.is_trained)
        lessons = list(map(label, means, folders))
        styles = teach_styles(maker, clustering, [scans for scans, _ in lessons])
        for student, (_, taught), folder in zip(styles.students, lessons, folders, strict=True):
            self.labels.of_the_rest(student if taught else start, folder)
        return styles


class LaterVote(Vote):
    """Has a finished study's teachers label more public scans. Its model is the start."""

    def __init__(self, study: PublicStudy, first: str, model: Segmenter) -> None:
        super().__init__(study)
        self._first, self._model = first, model
        self.maker = ModelMaker(study)  # No model is made, so no backbone is fitted.

    def notes(self) -> list[str]:
        note = "The scans must be public: their labels are not protected against them."
        return [*super().notes(), note]

    def pins(self) -> dict[str, str]:
        return super().pins() | {"the study": self._first}

    def finish(self, state: Tensors) -> Product:
        start, votes = self._model, NoisySum.from_state(state)
        _, taught = self.labels.of_the_voted(votes, self.study.draft, start, trained=True)
        self.labels.of_the_rest(start, self.study.draft)
        backbone = {"backbone": backbone_of(self.study, self._model)}
        return Product(stated=self.stated(taught=taught) | backbone)
