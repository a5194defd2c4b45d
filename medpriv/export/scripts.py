"""Copying the modules that an export runs into its own package, ``scripts``.

So an export labels with the very code that ``medpriv label`` uses, and needs no medpriv.
"""

import ast
import re
import sys
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path
from pkgutil import iter_modules

import medpriv

_ROOT = Path(medpriv.__file__).parent
_FOUND_BY_LISTING = ("medpriv.volumes.formats", "medpriv.models.networks")
_OWN_NAME = re.compile(r"""(^ *from |import_module\(f?["'])medpriv\b""", re.MULTILINE)


def write_scripts(folder: Path, runner: str, *, backbone: bool) -> dict[str, str]:
    """Write ``scripts/`` and ``requirements.txt``, and return the libraries with their versions.

    Args:
        runner: The module to copy, with all that it imports.
        backbone: Whether a backbone is loaded, for which transformers is needed.
    """
    files, libraries = _needed_by(runner)
    for file in files:
        copy = folder / "scripts" / file.relative_to(_ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(_OWN_NAME.sub(r"\1scripts", file.read_text("utf-8")), "utf-8")
    # pydicom and MONAI's command line load these two by themselves.
    unseen = {"gdcm"} if "onnxruntime" in libraries else {"gdcm", "fire"}
    versions = _versions((libraries | unseen) - (set() if backbone else {"transformers"}))
    lines = (f"{name}=={version}" if version else name for name, version in versions.items())
    (folder / "requirements.txt").write_text("\n".join(lines) + "\n")
    return versions


def _needed_by(module: str) -> tuple[set[Path], set[str]]:
    """Return the source files that a module may come to run, and the libraries they import."""
    files: set[Path] = set()
    libraries: set[str] = set()
    waiting = [module]
    while waiting:
        name = waiting.pop()
        top, *parts = name.split(".")
        if top != "medpriv":
            libraries.add(top)
            continue
        place = _ROOT.joinpath(*parts)
        file = place / "__init__.py" if place.is_dir() else place.with_suffix(".py")
        # After "from a import b", b may be a module or just a name in one.
        if file in files or not file.is_file():
            continue
        files.add(file)
        waiting += [name.rpartition(".")[0] or top, *_imports(ast.parse(file.read_bytes()))]
        if name in _FOUND_BY_LISTING:
            waiting += [found.name for found in iter_modules([str(place)], f"{name}.")]
    return files, libraries - sys.stdlib_module_names


def _imports(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module:
        yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child)


_distributions = cache(metadata.packages_distributions)


def _versions(libraries: set[str]) -> dict[str, str]:
    """Name each library as pip does. One that is not installed here has no version."""
    found = {}
    for library in libraries:
        if names := _distributions().get(library):
            found[names[0]] = metadata.version(names[0]).partition("+")[0]  # Not torch's +cpu.
        else:
            found[library] = ""
    return dict(sorted(found.items(), key=lambda item: item[0].lower()))
