"""Writing what may be shared: the model, the statement, the report and any public scores."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from medpriv.coordinator.brief import Brief
from medpriv.coordinator.method import Product
from medpriv.coordinator.styles import style_folder
from medpriv.models.model import Segmenter
from medpriv.models.training import pick_device
from medpriv.privacy.statement import Statement
from medpriv.report.page import render_report
from medpriv.report.record import Record
from medpriv.report.scores import Score
from medpriv.support.files import write_atomically, write_json
from medpriv.support.spec import digest
from medpriv.volumes.formats import format_of, volume_stem
from medpriv.volumes.pictures import overlay
from medpriv.volumes.scans import read_image

_OVERLAYS = 6


def naming_backbone(brief: Brief, statement: Statement, model: Segmenter | None) -> Statement:
    """Take the name from the config: the copy in a model's folder has lost it."""
    if not (model and (features := model.features) and (backbone := brief.recipe.model.backbone)):
        return statement
    hashes = features.spec.backbone_sha256, features.spec.whitening_sha256
    name = place.name if (place := Path(backbone.name)).is_absolute() else backbone.name
    return replace(statement, backbone=(name, *hashes))


def write_models(brief: Brief, product: Product) -> None:
    if product.model:
        product.model.save(brief.draft / "model", statement := product.statement.to_json())
        product.model.to(pick_device(brief.recipe.accelerator))
        for style, student in enumerate(product.styles.students):
            student.save(style_folder(brief, style) / "model", statement)


def write_report(brief: Brief, product: Product, scores: Mapping[str, Score]) -> None:
    pictures = _overlays(brief, product.model) if product.model else {}
    write_json(brief.draft / "privacy.json", product.statement.to_json())
    about = brief.recipe.study
    record = Record.of(brief.draft, about.name, about.purpose, _sources(brief, product))
    page = render_report(product.statement, scores, pictures, product.validated, record)
    write_atomically(brief.draft / "report.html", page)


def _sources(brief: Brief, product: Product) -> dict[str, str]:
    sources = {f"Scored model: {score.model}": score.sha256 for score in product.validated}
    if backbone := product.statement.backbone:
        sources |= {f"The weights of {backbone[0]}": backbone[1], "Its whitening": backbone[2]}
    for origin in product.statement.origins:
        sources[f"The start of the {origin.of}: {origin.name}"] = origin.sha256
    if codec := product.statement.codec:
        sources[f"The {codec[0]} codec"] = codec[1]
    if "public" in vars(brief) and brief.public:  # Only if the study has used them.
        scans = digest(sorted(public.identity.sha256 for public in brief.public))
        sources[f"The voxels of {len(brief.public)} public scan(s)"] = scans
    return sources


def _overlays(brief: Brief, model: Segmenter) -> dict[str, bytes]:
    """Picture the released model's masks on the first public scans."""
    pictures = {}
    for number, images in enumerate(brief.images[:_OVERLAYS], 1):
        values, grid = read_image(images)
        # An export builds a series' path from its tags.
        name = "DICOM series" if format_of(images[0]) == "dicom" else volume_stem(images[0].name)
        caption = f"{number}. {name}"
        pictures[caption] = overlay(values, model.segment(values, grid), grid)
    return pictures
