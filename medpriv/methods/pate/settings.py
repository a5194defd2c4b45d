"""The config's groups for PATE. Reading them needs no PyTorch."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from medpriv.methods.pate.codecs.settings import CodecSpec, FittedSettings, LowPassSettings
from medpriv.models.settings import NetworkSpec, TrainingSpec
from medpriv.rounds.method import MethodConfig
from medpriv.support.spec import Location, Patients, Spec

if TYPE_CHECKING:
    from medpriv.study.config import StudyConfig

CODEC_FILE = "codec.safetensors"


class TeacherSpec(Spec):
    """How many teachers a site trains, and how."""

    #: ``None`` gives every patient a teacher, which needs the least noise.
    per_site: Patients | None = None
    network: NetworkSpec = NetworkSpec(channels=(4, 8, 16))
    training: TrainingSpec = TrainingSpec(steps=100, batch_size=8, learning_rate=0.03)

    def count(self, patients: int) -> int:
        return min(self.per_site or patients, patients)


class TeacherConfig(TeacherSpec):
    """The teachers' settings, with the paths that no request may carry."""

    weights: Location | None = None
    #: The sites trained their teachers themselves. On one machine, this names their votes' folder.
    outside: bool | Location = False

    @property
    def spec(self) -> TeacherSpec:
        return TeacherSpec(**{name: getattr(self, name) for name in TeacherSpec.model_fields})


class VotesConfig(Spec):
    """Which public scans get a vote, and how its labels are drawn."""

    #: ``None`` votes on as many public scans as the noise allows.
    scans: Patients | None = None
    snap: bool = True


class PateGroups(MethodConfig):
    """PATE's part of a study's config."""

    teachers: TeacherConfig = TeacherConfig()
    codec: CodecSpec = LowPassSettings(kind="lowpass")
    votes: VotesConfig = VotesConfig()

    def check(self, config: "StudyConfig") -> None:
        teachers, training = self.teachers, self.teachers.training
        if teachers.network.kind == "head":
            raise ValueError("a teacher cannot be a head")
        if teachers.outside and teachers.weights:
            raise ValueError("teachers.outside cannot have teachers.weights")
        teachers.network.require_trainable(training.steps, training.batch_size, "teachers.training")

    @property
    def starts(self) -> dict[str, Path]:
        return {"teachers": self.teachers.weights} if self.teachers.weights else {}

    @property
    def public_masks(self) -> Path | None:
        return self.codec.masks if isinstance(self.codec, FittedSettings) else None

    @property
    def outside(self) -> bool | Path:
        return self.teachers.outside

    def for_later_run(self, release: Path) -> dict[str, Any]:
        """The files that a codec came from may be gone. Any other is refitted to the new noise."""
        if not (isinstance(self.codec, FittedSettings) and (self.codec.masks or self.codec.file)):
            return {}
        source = {"masks": None, "file": (release / CODEC_FILE).absolute()}
        return {"codec": self.codec.model_copy(update=source)}
