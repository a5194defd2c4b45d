"""The settings that a request for votes carries. Reading them needs no PyTorch."""

from medpriv.models.settings import NetworkSpec, TrainingSpec
from medpriv.support.spec import Patients, Spec

#: The most models that one validation may compare.
MOST_CANDIDATES = 8


class TeacherSpec(Spec):
    """How many teachers a site trains, and how."""

    #: ``None`` gives every patient a teacher, which needs the least noise.
    per_site: Patients | None = None
    network: NetworkSpec = NetworkSpec(channels=(4, 8, 16))
    training: TrainingSpec = TrainingSpec(steps=100, batch_size=8, learning_rate=0.03)

    def count(self, patients: int) -> int:
        return min(self.per_site or patients, patients)
