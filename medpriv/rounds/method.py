"""A method's record: all that the rest of medpriv knows of it. Reading one needs no PyTorch."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, util
from pathlib import Path
from pkgutil import iter_modules, resolve_name
from typing import TYPE_CHECKING, Any, Self

from medpriv.support.errors import MedprivError
from medpriv.support.spec import Spec

if TYPE_CHECKING:
    from medpriv.study.config import StudyConfig


NO_SECURE_SUM = {"secure_sum": "it runs on one machine, and has no sums to mask"}


class MethodConfig(Spec):
    """A method's own groups in a study's config, and what the rest must know of them."""

    def check(self, config: "StudyConfig") -> None:
        """Raise ``ValueError`` for other settings that do not go with this method."""

    def variants(self) -> list[Self]:
        """Return the settings that ``medpriv plan`` compares."""
        return [self]

    @property
    def is_pooled(self) -> bool:
        """Whether all the train rows count as one site."""
        return False

    @property
    def starts(self) -> dict[str, Path]:
        """Starting weights other than the model's, by what starts from them."""
        return {}

    @property
    def public_masks(self) -> Path | None:
        """A folder or manifest of masks that the coordinator learns from without noise."""
        return None

    @property
    def outside(self) -> bool | Path:
        """Whether the sites bring models of their own. On one machine, their folder."""
        return False


@dataclass(frozen=True, kw_only=True)
class Method:
    """One way to learn from patients. Its folder's ``__init__.py`` holds it as ``METHOD``."""

    name: str
    #: The folder's module, ``__name__``.
    package: str
    #: Its classes as ``module:Class``, which are loaded on first use. It has a ``request``, a
    #: ``site`` and a ``coordinator``, and may have a ``forecast``, a ``later`` run and an
    #: ``audit``.
    parts: Mapping[str, str]
    #: What a ledger calls its runs. Ledgers store it, so it must never change.
    purpose: str
    #: For the report: how the release was made, and what each site sent.
    how: str
    sent: str
    config: type[MethodConfig] = MethodConfig
    #: The rows of a manifest that it reads.
    split: str = "train"
    #: The reason for each ``privacy.trust`` that it cannot have.
    refused_trusts: Mapping[str, str] = field(default_factory=dict)
    #: If not, it is a loop on one machine.
    by_rounds: bool = True
    is_private: bool = True
    needs_backbone: bool = False
    #: Whether it needs public scans, to release a label for each.
    labels_public_scans: bool = False
    #: Whether it can cluster the sites' own results, where each site has one.
    gives_styles: bool = False
    #: Whether noise falls on a head's weights, so that fewer of them do better.
    noises_heads: bool = True
    #: Whether a site whose policy lists no methods answers it.
    is_allowed_by_default: bool = False
    #: What the first releases called its requests.
    first_kind: str = ""

    def load(self, part: str, default: Any = None) -> Any:
        return resolve_name(f"{self.package}.{self.parts[part]}") if part in self.parts else default


@cache
def methods() -> dict[str, Method]:
    """Return the built-in methods, and those that were registered."""
    found = iter_modules(import_module("medpriv.methods").__path__, "medpriv.methods.")
    return {(method := import_module(each.name).METHOD).name: method for each in found}


def find_method(name: str) -> Method:
    if name not in methods():
        raise MedprivError(f"there is no method {name[:40]!r}. Choose from {', '.join(methods())}")
    return methods()[name]


def register_methods(folders: Iterable[Path]) -> None:
    """Run each folder's ``__init__.py``. Only a party's own config names these, never a request."""
    for folder in folders:
        if not (file := folder / "__init__.py").is_file():
            raise MedprivError(f"plugins: {folder} is not a method's folder, with an __init__.py.")
        if (name := f"medpriv_method_{folder.name}") not in sys.modules:
            spec: Any = util.spec_from_file_location(name, file)
            sys.modules[name] = util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        method = sys.modules[name].METHOD
        if methods().setdefault(method.name, method) is not method:
            raise MedprivError(f"plugins: there is a method named {method.name} already.")
