"""The folder that ``medpriv cluster`` writes: masks, two tables, a picture and the model."""

import io
import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from medpriv.clustering.cases import Review
from medpriv.clustering.estimator import MOST_CLASSES, LabelClustering
from medpriv.clustering.raters import MaskFiles, RatedCase, label_warnings, labels_by_rater
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically
from medpriv.support.floods import summarised
from medpriv.support.names import case_file_name
from medpriv.support.progress import Progress, no_progress
from medpriv.volumes.formats.nifti import write_nifti
from medpriv.volumes.geometry import Array, Grid
from medpriv.volumes.pictures import COLOURS, axial_slice, fullest_slice, outline
from medpriv.volumes.table import write_table

MODEL_FILE = "clustering.json"
NOT_PRIVATE = (
    "NOT PRIVATE: clustering adds no noise. These files are only as private as the masks that went "
    "in. If all of those came from released private models on public scans, no budget was spent."
)
_CASES_PICTURED = 4


def fit_to_files(
    model: LabelClustering, cases: Sequence[RatedCase], progress: Progress = no_progress
) -> None:
    """Fit a new model, or refit one that has raters. New raters come after the known ones."""
    raters = list(dict.fromkeys([*model.client_names, *(r for case in cases for r in case.masks)]))
    used = labels_by_rater(cases, partial(progress, "Checking masks"))
    known = _numbers(model) if model.client_names else [0]
    numbers = [*known, *sorted(set[int]().union(*used.values()) - {*known})]
    if len(numbers) > MOST_CLASSES:
        raise MedprivError(f"The masks hold over {MOST_CLASSES - 1} labels. Are they scans?")
    for warning in summarised(list(label_warnings(used)), "warnings"):
        logging.getLogger("medpriv").warning("Warning: %s", warning)
    files = MaskFiles(cases, raters, numbers, partial(progress, "Comparing raters"))
    (model.refit if model.client_names else model.fit)(files, files.feedback(), files.present)
    files.on_case(len(cases), len(cases))
    model.client_names = raters
    model.label_numbers = [] if numbers == list(range(len(numbers))) else numbers


def _numbers(model: LabelClustering) -> list[int]:
    return model.label_numbers or list(range(model.confusion_.shape[1]))


def write_styles(
    model: LabelClustering, cases: Sequence[RatedCase], folder: Path, progress: Progress
) -> Counter[str]:
    """Return how many masks were left out, disputed, derived and so on."""
    if unknown := {rater for case in cases for rater in case.masks} - set(model.client_names):
        raise MedprivError(f"The model does not know rater {min(unknown)}. Add --refit.")
    pictures, numbers = {}, _numbers(model)
    written = np.array(numbers, np.min_scalar_type(max(numbers)))
    names = _file_names([case.name for case in cases])
    columns = [f"style{number + 1}" for number in range(model.preferences_.shape[1])]
    table: list[list[object]] = [["case", "readers", *columns, "left_out", "disputed"]]
    counts = Counter[str]()
    for done, case in enumerate(cases, 1):
        files = MaskFiles([case], model.client_names, numbers)
        reports = files[0]
        (review,) = model.review([reports], files.present, feedback=files.feedback())
        styles = label_maps(model, review.labels)
        table.append(_case_row(case, review, model.client_names))
        counts.update(review.origins, left_out=len(review.blunders), disputed=bool(review.disputed))
        for number, mask in enumerate(styles, 1):
            write_nifti(folder / f"style{number}" / names[case.name], written[mask], case.grid)
        if done <= _CASES_PICTURED:
            pictures[case.name] = _picture([r for r in reports if r is not None], styles, case.grid)
        progress("Writing styles", done, len(cases))
    write_table(folder / "cases.csv", table)
    write_table(folder / "raters.csv", rater_table(model))
    write_atomically(folder / "styles.png", _figure(model, pictures))
    write_atomically(folder / "PRIVACY.txt", NOT_PRIVATE + "\n")
    model.save(folder / MODEL_FILE)
    return counts


def _case_row(case: RatedCase, review: Review, raters: Sequence[str]) -> list[object]:
    left_out = "; ".join(f"{raters[rater]} ({why})" for rater, why in review.blunders.items())
    disputed = "; ".join(raters[rater] for rater in review.disputed)
    return [case.name, len(case.masks), *review.origins, left_out, disputed]


def _file_names(cases: Sequence[str]) -> dict[str, str]:
    """A case that is named as a file keeps that name, unless another case would get it too."""
    whole = {case: f"{case_file_name(case)}.nii.gz" for case in cases}
    short = {case: name.replace(".nii.gz.nii.gz", ".nii.gz") for case, name in whole.items()}
    return short if len({name.casefold() for name in short.values()}) == len(short) else whole


def label_maps(model: LabelClustering, probabilities: Array) -> Array:
    """Turn one case's probabilities into one label map per style."""
    binary = model.confusion_.shape[1] == 2
    return np.asarray(probabilities > 0.5 if binary else probabilities.argmax(1), np.uint8)


def rater_table(model: LabelClustering) -> list[list[object]]:
    right = model.confusion_.diagonal(axis1=1, axis2=2)
    columns = {f"style{number}": own for number, own in enumerate(model.preferences_.T, 1)}
    columns |= {"sensitivity": right[:, 1:].mean(1), "specificity": right[:, 0]}
    if hasattr(model, "outline_error_"):
        columns["outline_error"] = model.outline_error_
    rows = zip(
        model.client_names, np.column_stack([*columns.values()]).round(3).tolist(), strict=True
    )
    return [["rater", *columns], *([name, *row] for name, row in rows)]


def _picture(reports: list[Array], styles: Array, grid: Grid) -> Image.Image:
    index = fullest_slice(styles.max(0), grid)
    votes = np.sum([axial_slice(report, grid, index) > 0 for report in reports], axis=0)
    box: tuple[slice, ...] = ()
    if votes.any():
        box = tuple(slice(max(0, axis.min() - 3), axis.max() + 4) for axis in np.nonzero(votes))
    return outline(votes[box], [axial_slice(style, grid, index)[box] > 0 for style in styles], grid)


def _figure(model: LabelClustering, pictures: dict[str, Image.Image]) -> bytes:
    from matplotlib.figure import Figure  # Slow to import, and every study imports this module.
    from matplotlib.patches import Patch

    raters, styles = model.preferences_.shape
    heights = [3, 1 + raters / 4]
    figure = Figure(figsize=(11, 0.6 + sum(heights)), layout="constrained")
    rows = figure.add_gridspec(2, height_ratios=heights)
    top, bottom = figure.add_subfigure(rows[0]), figure.add_subfigure(rows[1])
    top.suptitle("Outlines are styles. The lighter the grey, the more raters marked it.")
    axes = top.subplots(1, len(pictures), squeeze=False).flat
    for axis, (name, picture) in zip(axes, pictures.items(), strict=True):
        axis.imshow(picture)
        axis.set_title(name, parse_math=False)
        axis.axis("off")
    left, right = bottom.subplots(1, 2, sharey=True)
    colours = [COLOURS[style % len(COLOURS)] for style in range(styles)]
    stacked = model.preferences_.cumsum(1).T
    for shares, ends, colour in zip(model.preferences_.T, stacked, colours, strict=True):
        left.barh(range(raters), shares, left=ends - shares, color=colour)
    left.set_yticks(range(raters), model.client_names, parse_math=False)
    left.set(xlabel="Preference", xlim=(0, 1), ylim=(raters - 0.5, -0.5))
    right.barh(range(raters), model.noise_, color="grey")
    right.set(xlabel="Error rate within their style")
    legend = [Patch(color=colour, label=f"Style {n}") for n, colour in enumerate(colours, 1)]
    bottom.legend(handles=legend, loc="outside right upper")
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=90)
    return buffer.getvalue()
