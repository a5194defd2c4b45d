"""Reading a model's folder."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from medpriv.features.backbone import load_backbone
from medpriv.features.tokens import Features
from medpriv.models.known import KNOWN_FILE, Known
from medpriv.models.model import (
    FORMAT,
    WHITENING_FILE,
    AveragedModel,
    HeadModel,
    Model,
    ModelSpec,
    Segmenter,
    new_network,
)
from medpriv.models.weights import load_weights
from medpriv.privacy.provenance import ADAPTED, Provenance
from medpriv.support.errors import MedprivError
from medpriv.support.files import file_sha256, read_json
from medpriv.support.spec import Scale, digest, explain

_MEMBERS = TypeAdapter(dict[Annotated[str, Field(pattern=r"^[\w%~-]+$")], Scale])


def read_model_json(path: Path) -> dict[str, Any]:
    content = read_json(path, version=range(1, FORMAT + 1))
    if not isinstance(content.setdefault("privacy", {}), dict):
        raise MedprivError(f"{path}: the file is damaged (no valid privacy entry). Copy it again.")
    return content


def provenance_of(folder: Path) -> Provenance:
    content = read_model_json(path := folder / "model.json")
    if (own := content.get("made_by")) is None:
        # An earlier release did not name its study, so the files' hashes stand for it.
        hashes = list(map(file_sha256, sorted(folder.rglob("weights.safetensors"))))
        own = {"study": digest(hashes)[:32]}
    return Provenance.stated_in(content["privacy"] | own, path)


def is_adapted(folder: Path) -> bool:
    return "made_by" in read_model_json(folder / "model.json") and provenance_of(folder).is_adapted


def load_spec(folder: Path) -> tuple[ModelSpec, dict[str, float]]:
    """Return what a model does and, if it is an average, its members' weights."""
    if not (path := folder / "model.json").is_file():
        raise MedprivError(f"{folder}: no model.json here. Name a run's release/model folder.")
    content = read_model_json(path)
    try:
        spec = ModelSpec.stored({k: content[k] for k in ModelSpec.model_fields if k in content})
        return spec, _MEMBERS.validate_python(content.get("members", {}))
    except ValidationError as error:
        raise MedprivError(
            f"{path}: the file is damaged ({explain(error)}). Copy it again."
        ) from error


def load_model(folder: Path) -> Segmenter:
    spec, members = load_spec(folder)
    if members:
        models = [load_model(folder / name) for name in members]
        return AveragedModel(models, list(members.values()), list(members))
    weights = folder / "weights.safetensors"
    # Building the network that a damaged model.json describes could take all the memory.
    if not weights.is_file() or weights.stat().st_size < spec.network.fewest_weights:
        raise MedprivError(f"{weights}: the weights are missing, damaged or another network's.")
    features, known = None, None
    try:
        if "knows_scans" in read_model_json(folder / "model.json"):
            known = Known.from_bytes((folder / KNOWN_FILE).read_bytes(), len(spec.task.channels))
        if spec.features:
            if not (folder / "backbone").is_dir():  # It would be taken for a name to download.
                raise MedprivError("its backbone is missing")
            backbone = load_backbone(str(folder / "backbone"))
            spec.features.require_channels(len(spec.task.channels))
            features = Features.checked(spec.features, backbone, load_file(folder / WHITENING_FILE))
        if known and not known.fits(features.reader if features else None):
            raise MedprivError(f"its {KNOWN_FILE} is another model's")
        network = new_network(spec, features)
    except (OSError, SafetensorError, MedprivError) as error:
        raise MedprivError(f"{folder}: {error}. Copy the whole model folder again.") from error
    load_weights(network, weights)
    with safe_open(weights, "pt") as opened:
        carried = Provenance.in_metadata(opened.metadata(), weights)
    if any(each.is_adapted for each in carried) and not is_adapted(folder):
        raise MedprivError(f"{weights}: this is not the folder's own file, and is {ADAPTED}")
    model = HeadModel(spec, network, features) if features else Model(spec, network)
    model.known = known
    return model
