"""A run's folder: ``private/`` never leaves, and ``release/`` appears whole or not at all."""

import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import Field

from medpriv.support.errors import MedprivError
from medpriv.support.files import exclusive_folder, read_json, remove_partial_files, write_json
from medpriv.support.scratch import claimed, scratch_of
from medpriv.support.spec import Stored

#: Runs in format 1 have the first releases' defaults.
FORMAT, FORMATS = 2, range(1, 3)
PATIENTS_PIN = "the patient list or their files"
BACKBONE_PIN = "the backbone"


class _State(Stored):
    """The content of ``run.json``."""

    study: str = Field(pattern="^[0-9a-f]+$")
    pins: dict[str, str]
    ledgers: dict[str, str]
    left_out: list[str] = Field(default_factory=list)


def began_early(private: Path) -> bool:
    with suppress(MedprivError):
        return bool(read_json(private / "run.json", version=1))
    return False


class RunFolder:
    """A run's paths, and the identity that lets it resume."""

    def __init__(self, root: Path, *, finished: bool = False, disk: Path | None = None) -> None:
        self._finished = finished
        self.root = root
        self.release = root / "release"
        self.private = root / "private"
        self.scratch = scratch_of(self.private, disk)
        # It stays on the run's own disk, so that one rename can make it the release.
        self.draft = self.private / "scratch" / "release"
        self._state = self.private / "run.json"
        self.study = secrets.token_hex(16)
        self.ledger_ids: dict[str, str] = {}
        #: The marks of the IDs of those who had withdrawn before the run began.
        self.left_out: list[str] = []
        self._pins: dict[str, str] | None = None
        self.inspect()

    @property
    def started(self) -> bool:
        return self._pins is not None

    @property
    def began_without_backbone_pin(self) -> bool:
        return self._pins is not None and BACKBONE_PIN not in self._pins

    @property
    def run_id(self) -> str:
        """What the ledgers of earlier releases call the run."""
        return (self._pins or {}).get("the request to the sites", self.study)

    def inspect(self) -> None:
        """Refuse a finished run, and pick up the identity of an unfinished one."""
        if self.release.exists() and not self._finished:
            raise MedprivError(
                f"{self.root} holds a finished run, which is never overwritten. Name another "
                "folder with --output. Every new run on the same patients spends more privacy."
            )
        if self._state.exists():
            state = _State.read(self._state, FORMATS)
            self.study, self._pins, self.ledger_ids = state.study, state.pins, state.ledgers
            self.left_out = state.left_out
        elif (self.private / "sites").exists() or (self.private / "checkpoints").exists():
            raise MedprivError(f"{self._state} is missing. Restore it, or use another --output.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        with exclusive_folder(self.private, self.draft.parent), claimed(self.private, self.scratch):
            self.inspect()
            remove_partial_files(self.root, below=False)  # Requests are written there.
            yield

    def changed(self, pins: Mapping[str, str], names: Iterable[str]) -> list[str]:
        return [name for name in names if pins.get(name) != (self._pins or {}).get(name)]

    def check_pins(self, pins: Mapping[str, str]) -> None:
        """Refuse to resume if anything that the spending rests on has changed."""
        if changed := self.changed(pins, self._pins or ()):
            raise MedprivError(
                f"{self.root} holds an unfinished run, but these have changed since it began: "
                f"{', '.join(changed)}. Restore them to resume ({self.private / 'config.yaml'} "
                "has its settings), or start a new run with --output."
            )

    def start(self, pins: dict[str, str], ledger_ids: dict[str, str]) -> None:
        if not self.started:
            state = {"format": FORMAT, "study": self.study, "pins": pins, "ledgers": ledger_ids}
            write_json(self._state, state | {"left_out": self.left_out})
            self._pins, self.ledger_ids = pins, ledger_ids
