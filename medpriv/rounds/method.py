"""A method's record: all that the rest of medpriv knows of it. Reading one needs no PyTorch."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module, util
from pathlib import Path
from pkgutil import iter_modules, resolve_name
from typing import TYPE_CHECKING, Any, Self

from medpriv.support.errors import MedprivError
from medpriv.support.spec import Spec, digest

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
    """One way to learn from patients. Its folder's ``__init__.py`` holds it as ``METHOD``.

    Whatever its parts compute, a site clips each contribution, and charges and noises the sum.
    examples/mean_volume is a whole method.
    """

    name: str
    #: It has a ``request``, a ``site`` and a ``coordinator``, and may have a ``forecast``, a
    #: ``later`` run, an ``audit`` and a ``deal``. Each is given itself, or as ``module:Name``,
    #: which is loaded from its folder on first use.
    parts: Mapping[str, Any]
    #: The folder's module. It is filled in when the method is found.
    package: str = ""
    #: What a ledger calls its runs, if not by its name. It must never change.
    purpose: str = ""
    #: For the report: how the release was made, and what each site sent.
    how: str = (
        "Each patient's contribution was capped, the contributions were added up, and noise was "
        "added. Everything here was made from the noisy sums."
    )
    sent: str = "One sum of its patients' contributions in each round."
    config: type[MethodConfig] = MethodConfig
    #: The rows of a manifest that it reads.
    split: str = "train"
    #: The reason for each ``privacy.trust`` that it cannot have.
    refused_trusts: Mapping[str, str] = field(default_factory=dict)
    #: If not, it is a loop on one machine.
    by_rounds: bool = True
    is_private: bool = True
    needs_backbone: bool = False
    #: Its own defaults for settings below ``model``, by group.
    model_defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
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
        found = self.parts.get(part, default)
        return resolve_name(f"{self.package}.{found}") if isinstance(found, str) else found

    def settings_in(self, own: MethodConfig) -> dict[str, Any]:
        """Return the config's settings that the request has under the same name."""
        return {name: value for name, value in own if name in self.load("request").model_fields}


@cache
def methods() -> dict[str, Method]:
    """Return the built-in methods, and those that were registered."""
    folders = (import_module(f"medpriv.methods.{name}") for name in _built_in())
    return {own.METHOD.name: replace(own.METHOD, package=own.__name__) for own in folders}


def find_method(name: str) -> Method:
    if name not in methods():
        raise MedprivError(f"there is no method {name[:40]!r}. Choose from {', '.join(methods())}")
    return methods()[name]


def register_methods(folders: Iterable[Path]) -> list[str]:
    """Run each folder's ``__init__.py``, and return the names of their methods.

    Only a party's own config or script names these folders, never a request.
    """
    names: list[str] = []
    for folder in folders:
        method = _plugin_in(folder.resolve())
        if method.name in names or method.name in _built_in():
            raise MedprivError(f"plugins: there is a method named {method.name} already.")
        methods()[method.name] = method
        names.append(method.name)
    return names


def _built_in() -> list[str]:
    return [each.name for each in iter_modules(import_module("medpriv.methods").__path__)]


@cache
def _plugin_in(folder: Path) -> Method:
    """Folders in other places may have the same name, so the module is named by the whole path."""
    if not (file := folder / "__init__.py").is_file():
        raise MedprivError(f"plugins: {folder} is not a method's folder, with an __init__.py.")
    spec: Any = util.spec_from_file_location(f"medpriv_plugin_{digest(str(folder))[:12]}", file)
    sys.modules[spec.name] = module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not isinstance(method := getattr(module, "METHOD", None), Method):
        raise MedprivError(f"{file}: it must set METHOD to a Method.")
    if missing := {"request", "site", "coordinator"} - method.parts.keys():
        raise MedprivError(f"{file}: METHOD.parts has no {min(missing)}.")
    return replace(method, package=spec.name)
