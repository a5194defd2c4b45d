"""Writing what may be shared: the model, the statement, the report and any public scores."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from medpriv.coordinator.method import Product
from medpriv.coordinator.public import PublicStudy
from medpriv.coordinator.styles import style_folder
from medpriv.models.known import FEWEST_SCANS, Drawn, Known, worth_knowing
from medpriv.models.model import Segmenter
from medpriv.privacy.statement import Statement
from medpriv.report.page import render_report
from medpriv.report.record import Record
from medpriv.report.scores import Score
from medpriv.support.devices import pick_device
from medpriv.support.files import write_atomically, write_json
from medpriv.support.spec import digest
from medpriv.volumes.formats import format_of, volume_stem
from medpriv.volumes.pictures import overlay
from medpriv.volumes.scans import read_image

_OVERLAYS = 6
CANNOT_TELL = (
    f"With fewer than {FEWEST_SCANS} public scans, the model cannot tell a scan of another kind "
    "from its own, and will label it."
)


def backbone_of(study: PublicStudy, model: Segmenter | None) -> tuple[str, str, str] | None:
    """Take the name from the config: the copy in a model's folder has lost it."""
    if not (model and (features := model.features) and (backbone := study.recipe.model.backbone)):
        return None
    name = place.name if (place := Path(backbone.name)).is_absolute() else backbone.name
    return name, features.spec.backbone_sha256, features.spec.whitening_sha256


def write_models(study: PublicStudy, product: Product, stated: Statement) -> None:
    if product.model:
        product.model.to(pick_device(study.recipe.accelerator))
        if len(study.images) >= FEWEST_SCANS:
            known = Known.of(_drawn(study, product.model))
            for model in (product.model, *product.styles.students):
                for each in (model, *(member for member, _ in model.networks())):
                    each.known = known
        product.model.save(study.draft / "model", statement := stated.to_json())
        for style, student in enumerate(product.styles.students):
            student.save(style_folder(study, style) / "model", statement)


def _drawn(study: PublicStudy, model: Segmenter) -> Iterator[Drawn]:
    scans = [public.scan for public in study.scans]
    chosen = worth_knowing(len(scans), scans[0].shape[2])
    for done, at in enumerate(chosen, 1):
        image, spacing = scans[at].image(), scans[at].spacing
        yield image, spacing, model.draw(image, spacing)
        study.progress("Getting to know the public scans", done, len(chosen))


def write_report(
    study: PublicStudy, product: Product, statement: Statement, scores: Mapping[str, Score]
) -> None:
    pictures = _overlays(study, product.model) if product.model else {}
    write_json(study.draft / "privacy.json", statement.to_json())
    about = study.recipe.study
    record = Record.of(study.draft, about.name, about.purpose, _sources(study, product, statement))
    record = replace(record, approval=about.approval, recipients=about.recipients)
    caveat = CANNOT_TELL if product.model and not product.model.known else ""
    page = render_report(statement, scores, pictures, product.validated, record, caveat)
    write_atomically(study.draft / "report.html", page)


def _sources(study: PublicStudy, product: Product, statement: Statement) -> dict[str, str]:
    sources = {f"Scored model: {score.model}": score.sha256 for score in product.validated}
    if backbone := statement.backbone:
        sources |= {f"The weights of {backbone[0]}": backbone[1], "Its whitening": backbone[2]}
    for origin in statement.origins:
        sources[f"The start of the {origin.of}: {origin.name}"] = origin.sha256
    if codec := statement.codec:
        sources[f"The {codec[0]} codec"] = codec[1]
    if "scans" in vars(study) and study.scans:  # Only if the study has used them.
        scans = digest(sorted(public.identity.sha256 for public in study.scans))
        sources[f"The voxels of {len(study.scans)} public scan(s)"] = scans
    return sources


def _overlays(study: PublicStudy, model: Segmenter) -> dict[str, bytes]:
    """Picture the released model's masks on the first public scans."""
    pictures = {}
    for number, images in enumerate(study.images[:_OVERLAYS], 1):
        values, grid = read_image(images)
        # An export builds a series' path from its tags.
        name = "DICOM series" if format_of(images[0]) == "dicom" else volume_stem(images[0].name)
        caption = f"{number}. {name}"
        pictures[caption] = overlay(values, model.segment(values, grid), grid)
    return pictures
