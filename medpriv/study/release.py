"""Writing what may leave: the model, the statement, the report and any public scores."""

from dataclasses import dataclass
from typing import Any

from medpriv._files import write_atomically, write_json
from medpriv.report.page import render_report
from medpriv.segmentation.training import pick_device
from medpriv.study.context import Context
from medpriv.study.method import Product
from medpriv.study.run_folder import RunFolder
from medpriv.study.scores import score_study
from medpriv.study.styles import style_folder
from medpriv.volumes.nifti import nifti_stem
from medpriv.volumes.pictures import overlay
from medpriv.volumes.scans import read_image

_SCORES_FORMAT = 1
_OVERLAYS = 6
_TIMING_LIMIT = (
    "The coordinator sees whether and when each site answers. A site hides how long a training "
    "round took only if it needs less than its round_seconds; other timings are not protected."
)


@dataclass(frozen=True)
class Summary:
    folder: RunFolder
    statement: dict[str, Any]
    #: Mean Dice by what was scored; empty unless the config declares the test split public.
    public_scores: dict[str, float]
    has_private_scores: bool


def publish(context: Context, product: Product) -> Summary:
    config, folder = context.config, context.folder
    statement: dict[str, Any] = product.statement | {
        "method": config.method,
        "control": config.control,
    }
    statement["one_machine"] = context.one_machine
    if context.link:
        statement["missing_sites"] = sorted(
            context.sizes.keys() - product.statement["sites"].keys()
        )
    if not context.one_machine:
        statement["limits"] = [*product.statement["limits"], _TIMING_LIMIT]
    scores = {}
    if product.model:
        product.model.save(folder.draft / "model", statement)
        product.model.to(pick_device(config.runtime.accelerator))
        for style, student in enumerate(product.styles.students):
            student.save(style_folder(context, style) / "model", statement)
        scores = score_study(context, product.model, product.styles)
        write_json(folder.private / "scores.json", {"format": _SCORES_FORMAT, **scores})
    public = {n: score["dice"] for n, score in scores.items() if config.data.test_is_public}
    write_json(folder.draft / "privacy.json", statement)
    write_atomically(
        folder.draft / "report.html", render_report(statement, public, _overlays(context, product))
    )
    folder.publish()
    return Summary(folder, statement, public, bool(scores) and not public)


def _overlays(context: Context, product: Product) -> dict[str, bytes]:
    """Picture the released model's masks on the first public scans."""
    pictures: dict[str, bytes] = {}
    for case in context.manifest.split("public")[:_OVERLAYS] if product.model else ():
        assert product.model is not None
        values, grid = read_image(case.images)
        caption = f"{len(pictures) + 1}. {nifti_stem(case.images[0].name)}"
        pictures[caption] = overlay(values, product.model.segment(values, grid), grid)
    return pictures
