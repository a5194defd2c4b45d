"""Telling the user's own code from the libraries that they installed."""

import dis
import site
import sys
import sysconfig
import types
from collections.abc import Mapping
from functools import cache
from importlib.metadata import distributions
from typing import Any

from medpriv.dpsgd.seeding import codes_in, is_users

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def package(module: object) -> str:
    return str(module).partition(".")[0]


def is_own(namespace: Mapping[str, Any]) -> bool:
    """Tell from a module's globals whether it is the user's work, and not from a package index."""
    return _is_own(namespace.get("__name__"), namespace.get("__file__"))


@cache
def _is_own(module: object, file: object) -> bool:
    name = package(module)
    if not isinstance(file, str):
        return is_users(name)
    if file.startswith(_INSTALLED):
        return is_users(name) and name in _installed_directly()
    return is_users(name) or name in sys.stdlib_module_names  # Theirs may share such a name.


def namespace_of(definition: Any) -> Mapping[str, Any]:
    """Return the globals of the module in which a class or function says it was defined."""
    name = definition.__module__
    return getattr(sys.modules.get(name), "__dict__", None) or {"__name__": name}


def names_in(code: types.CodeType, *operations: str) -> list[str]:
    """Return the names to which a function applies these bytecode operations, on any branch."""
    steps = (step for inner in codes_in(code) for step in dis.get_instructions(inner))
    return sorted({step.argval for step in steps if step.opname in operations})


@cache
def _installed_directly() -> frozenset[str]:
    """Return the packages that came from a folder, a file or a repository."""
    return frozenset(
        package(file.parts[0])
        for each in distributions()
        # Conda's packages keep the address of the folder in which they were built.
        if each.read_text("direct_url.json") and "conda" not in (each.read_text("INSTALLER") or "")
        for file in each.files or ()
    )
