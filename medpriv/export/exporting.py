"""Writing a whole export, or nothing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medpriv import __version__
from medpriv.export.bundle import write_bundle
from medpriv.export.onnx_file import require_onnx, write_onnx, write_runner
from medpriv.models.loading import is_adapted, load_model, provenance_of
from medpriv.models.model import FORMAT, ModelSpec
from medpriv.support.errors import MedprivError
from medpriv.support.files import read_json, write_atomically, write_json
from medpriv.support.publishing import publish
from medpriv.support.spec import digest


@dataclass(frozen=True)
class Export:
    """What was written."""

    spec: ModelSpec
    statement: dict[str, Any]
    #: Holds the bundle, or the runner of an ONNX graph.
    folder: Path
    graph: Path | None


def export_model(source: Path, kind: str, output: Path) -> Export:
    """Write the folder ``output``. If that names an .onnx file, a folder goes beside the file."""
    folder, graph = output, output / "model.onnx" if kind == "onnx" else None
    if graph:
        require_onnx()
        if output.suffix.lower() == ".onnx":
            folder, graph = output.with_name(f"{output.stem}_runner"), output
    model = load_model(source)
    model.to("cpu")  # A backbone that this process loaded before may be on a GPU.
    statement = read_statement(source)

    def write(draft: Path) -> None:
        write_json((staged := draft / folder.name) / "privacy.json", statement)
        _copy_licences(source, staged / "licences")
        if graph:
            write_onnx(model, statement, draft / graph.relative_to(output.parent))
            write_runner(
                model, statement, staged, f"../{graph.name}" if graph == output else graph.name
            )
        else:
            write_bundle(model, statement, staged)

    content = digest([__version__, kind, model.digest(), statement])
    publish([*dict.fromkeys([folder, output])], content, write)
    return Export(model.spec, statement, folder, graph)


def _copy_licences(model: Path, folder: Path) -> None:
    """Beside its weights and its config, a model's backbone has only its terms."""
    for file in model.rglob("backbone/[!.]*"):
        if file.is_file() and file.suffix not in (".json", ".safetensors"):
            write_atomically(folder / file.relative_to(model), file.read_bytes())


def read_statement(source: Path) -> dict[str, Any]:
    """Return the release's whole statement if the model lies in one, else the model's own."""
    own: Any = read_json(source / "model.json", version=range(1, FORMAT + 1)).get("privacy")
    if not _is_guarantee(own):
        raise MedprivError(f"{source}: model.json has no valid privacy entry. Copy it again.")
    if is_adapted(source):  # It is no part of any release that it lies in.
        return {"format": 1} | provenance_of(source).model_dump(mode="json")
    beside = _release_of(source) / "privacy.json"
    if not beside.is_file():
        return {"format": 1} | dict(own)
    whole: dict[str, Any] = {"format": 1} | read_json(beside, version=1)
    # A study's model has its training patients' figures. Validation patients may have spent more.
    trained = dict(whole)
    if own["private"] and "validation" in whole:
        for key in ("epsilon", "delta"):
            trained[key] = max((site.get(key, 0) for site in whole["sites"].values()), default=0)
    keys = "private", "epsilon", "delta"
    if not any(all(one.get(key) == own[key] for key in keys) for one in (trained, whole)):
        raise MedprivError(
            f"{beside} states another guarantee than {source}. Put the model beside its own "
            "release's privacy.json, or in a folder without one."
        )
    return whole


def _release_of(model: Path) -> Path:
    """A release holds ``model``, its members if it is an average, and ``styles/STYLE/model``."""
    folder = model.resolve().parent
    if (folder / "model.json").is_file():
        folder = folder.parent
    return folder.parents[1] if folder.parent.name == "styles" else folder


def _is_guarantee(entry: Any) -> bool:
    if not isinstance(entry, dict) or not {"private", "epsilon", "delta"} <= entry.keys():
        return False
    return not entry["private"] or all(
        isinstance(entry[k], int | float) for k in ("epsilon", "delta")
    )
