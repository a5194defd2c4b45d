"""What a training method offers to a study."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from medpriv.segmentation.model import Segmenter
from medpriv.study.styles import Styles


@dataclass(frozen=True)
class Preview:
    """What a run will do and cost, for people to read."""

    stages: list[str]
    #: One row per site, by column heading.
    sites: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Product:
    model: Segmenter | None
    statement: dict[str, Any]
    styles: Styles = field(default_factory=Styles)


class Method(Protocol):
    def preview(self) -> Preview:
        """Refuse a run that cannot finish, or describe it. Nothing is spent or stored."""

    def pins(self) -> dict[str, str]:
        """Return digests of the method's own settings that a resumed run must keep."""

    def ledger_names(self) -> list[str]: ...

    def run(self) -> Product:
        """Train, putting any files other than the model in the release's draft."""
