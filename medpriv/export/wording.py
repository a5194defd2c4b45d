"""What an export says about itself, for a reader who has never seen medpriv."""

from collections.abc import Mapping, Sequence
from typing import Any

from medpriv.models.inference import AIR_LEVEL
from medpriv.models.model import ModelSpec
from medpriv.volumes.preparing import BACKGROUND, BRIGHTEST

REMEDY = (
    "run.py, which was exported with this graph, does all of these steps. To do them in another "
    "program, follow the function named after each, in the scripts folder beside run.py."
)
_INPUTS = (
    "The input is a scan, a folder of scans or a manifest. Each scan gets a NIfTI mask on its own "
    "grid, and a row in `labelling.csv`."
)
_BACKBONE_TERMS = (
    "The model holds a pretrained backbone, whose own licence still applies.\n"
    "Any licence that came with it is in the folder licences."
)
_BRANCHES = (
    "\n\nEach output depends on one input. Cut out the part that you need with "
    "`onnx.utils.extract_model`, or fill the other inputs with zeros."
)


def guarantee(statement: Mapping[str, Any]) -> str:
    if not statement["private"]:
        return "This model is NOT PRIVATE. Guard it as you would the patients' scans."
    return (
        "This model is differentially private for each patient, with epsilon "
        f"{statement['epsilon']:g} and delta {statement['delta']:g}."
    )


def summary(spec: ModelSpec, statement: Mapping[str, Any]) -> str:
    task = spec.task
    values = (" or ".join(str(task.label_map[label][0]) for label in own) for own in task.members)
    pairs = zip(task.classes, values, strict=True)
    classes = ", ".join(f"{name} (mask value {value})" for name, value in pairs)
    return (
        f"Segments {classes} in MRI scans with these channels, in this order: "
        f"{', '.join(task.channels)}. {guarantee(statement)}"
    )


def tensors(spec: ModelSpec) -> tuple[dict[str, str], dict[str, str]]:
    """Describe the graph's inputs and its outputs, by name."""
    channels, classes = len(spec.task.channels), len(spec.task.classes)
    values = f"Values are normalised, so that air is {BACKGROUND:g} and typical tissue is 0."
    if spec.features:
        given = {
            "slice": f"({channels}, x, y), one axial slice of any size that is square in "
            f"millimetres. The axes are channel, right and anterior. {values}"
        }
        returned = {
            "scores": f"(heads, {classes}, cells, cells), for each head, class and small square "
            "of the slice, in standard deviations of normal tissue. They are not probabilities.",
            "description": "(cells, cells, width), the backbone's own description of each small "
            "square, by which a scan of another kind is told.",
        }
    else:
        patch, axes = _sizes_and_axes(spec.network.patch)
        given = {"windows": f"(batch, {channels}, {patch}). {axes} {values}"}
        returned = {
            "probabilities": f"(batch, {classes}, {patch}), one channel for each class. The "
            "background has no channel: its probability is what the classes leave."
        }
    if spec.cascade:
        window = spec.cascade.window
        given["window_slice"] = (
            f"({channels}, {window.shape[0]}, {window.shape[1]}), one axial slice of a window. "
            "Over the whole window, each channel has mean 0 and standard deviation 1."
        )
        returned["tokens"] = (
            f"(heads, {window.cells}, {window.cells}, components), the backbone's whitened "
            "description of each small square of window_slice."
        )
        if spec.cascade.is_corrected:
            patch, axes = _sizes_and_axes(window.patch)
            given["patches"] = (
                f"(batch, {channels}, {patch}), {'the slices of ' * window.is_flat}a window, "
                f"scaled like window_slice. {axes}"
            )
            returned["odds"] = (
                f"(heads, batch, {classes}, {patch}), the student's log-odds of each class in "
                "patches, before they are corrected."
            )
            half, _ = _sizes_and_axes([side // 2 for side in window.patch])
            returned["features"] = (
                f"(heads, batch, components, {half}), what the student's decoder sees in patches."
            )
    return _typed(given), _typed(returned)


def _typed(described: Mapping[str, str]) -> dict[str, str]:
    return {name: f"{name}: float32 {text}" for name, text in described.items()}


def _sizes_and_axes(patch: Sequence[int]) -> tuple[str, str]:
    axes = "right and anterior" if len(patch) == 2 else "right, anterior and superior"
    return ", ".join(map(str, patch)), f"After batch and channel, the axes run {axes}."


def steps_outside(spec: ModelSpec) -> tuple[dict[str, str], dict[str, str]]:
    """Name and describe the steps before and after the graph, in their order."""
    before = {
        "orientation": "Permute and flip the axes to run right, anterior and superior "
        "(volumes/geometry.py: Grid.to_ras).",
        "normalisation": "Scale each channel of the whole scan linearly, so that its 0.5th "
        f"percentile is {BACKGROUND:g} and the median of the values above its mean is 0. Clip to "
        f"between {BACKGROUND:g} and {BRIGHTEST:g} (volumes/preparing.py: normalise).",
    }
    after = {}
    if resampled := any(spec.task.spacing):
        sizes = " x ".join(f"{mm:g} mm" if mm else "unchanged" for mm in spec.task.spacing)
        before["resampling"] = (
            f"Resample to voxels of {sizes} over the same extent: average to shrink, and "
            "interpolate linearly to grow (volumes/preparing.py: resize)."
        )
    if spec.features:
        before["choice of slices"] = (
            f"Take an axial slice about every {spec.features.slice_mm:g} mm, cut or padded to a "
            "square around the head (features/frames.py: Frame.of, Frame.cut)."
        )
        after["spreading of scores"] = (
            "Smooth each head's scores across slices, and interpolate them to voxels "
            "(features/frames.py: Frame.spread)."
        )
        after["outlining"] = (
            "Keep the connected regions that score highly enough (models/outlines.py: lesion_maps)."
        )
        if spec.cascade:
            after |= _redrawing(spec.cascade.is_corrected)
        after[next(reversed(after))] += " Average several heads' maps by the metadata's shares."
    else:
        before["sliding windows"] = (
            f"Crop to the box in which any channel passes {AIR_LEVEL:g}, widened to at least one "
            f"window. Pad a smaller scan with {BACKGROUND:g}. Cut windows that overlap by a "
            f"quarter{', on each axial slice' if len(spec.network.patch) == 2 else ''}. Outside "
            "the box is background (models/inference.py: slide)."
        )
        after["blending of windows"] = (
            "Average the windows with Gaussian weights, whose sigma is an eighth of a window "
            "(models/inference.py: slide)."
        )
    if spec.snap:
        after["snapping"] = (
            "Move each outline onto the scan's edges (models/snapping.py: snap_to_scan)."
        )
    after["choice of labels"] = (
        f"{'Resample to the grid of the scan, take' if resampled else 'Take'} the likeliest "
        "label or the background, and restore the axes (volumes/preparing.py: restore_mask)."
    )
    if spec.largest_component:
        after["largest component"] = (
            "Keep the largest connected piece (models/inference.py: largest_component)."
        )
    after["review"] = (
        "Refuse a scan of another kind than those in the metadata's known, and name any reason "
        "to doubt the mask (models/review.py: review)."
    )
    return before, after


def _redrawing(is_corrected: bool) -> dict[str, str]:
    """A cascade's steps after its finder's outline."""
    steps = {
        "choice of windows": "Snap that outline onto the scan's edges, and cut a window around "
        "each of its strongest pieces. Pass some slices of each window through the graph as "
        "window_slice (models/cascade/redrawing.py: find, look).",
        "redrawing": "Describe each voxel of a window, and weigh that description by the outline "
        "in the metadata's heads (models/cascade/redrawing.py: for_outline, drawn).",
    }
    if is_corrected:
        steps["correction"] = (
            "Pass the window through the graph as patches. Weigh the result, with the redrawn "
            "outline, by the correction in the metadata's heads (models/cascade/redrawing.py: "
            "for_correction)."
        )
    steps["pasting of windows"] = (
        "Put each window's probabilities in its place. Elsewhere the snapped outline stands "
        "(models/cascade/redrawing.py: redraw)."
    )
    return steps


def licence(spec: ModelSpec) -> str:
    """Only a model's owner can choose its terms, so this grants none."""
    text = (
        "The study that released this model sets the terms for its use. Exporting it has granted\n"
        "no rights. Before you pass it on, put that study's terms in place of this paragraph.\n"
    )
    return f"{text}\n{_BACKBONE_TERMS}\n" if spec.features else text


def onnx_readme(spec: ModelSpec, statement: Mapping[str, Any]) -> str:
    before, after = (
        "\n".join(f"1. **{name.capitalize()}.** {text}" for name, text in steps.items())
        for steps in steps_outside(spec)
    )
    graph = "\n".join(
        f"- {side} `{text.replace(':', '`:', 1)}"
        for side, described in zip(("Input", "Output"), tensors(spec), strict=True)
        for text in described.values()
    )
    return f"""# An MRI segmentation model in ONNX

{summary(spec, statement)}

## Labelling scans

    pip install -r requirements.txt
    python run.py --input SCANS --output MASKS

{_INPUTS}

## The graph

{graph}{_BRANCHES if spec.cascade else ""}

Its metadata repeats this page, and holds the model's settings and privacy statement, as JSON.

## Steps that are not in the graph

{REMEDY}

Before the graph:

{before}

After it:

{after}

## Licence

{licence(spec)}"""


def bundle_readme(spec: ModelSpec, statement: Mapping[str, Any]) -> str:
    return f"""# An MRI segmentation model as a MONAI bundle

{summary(spec, statement)}

In the bundle's folder, run:

    pip install -r requirements.txt
    python -m monai.bundle run --config_file configs/inference.json \\
        --dataset_dir SCANS --output_dir MASKS

{_INPUTS}

The bundle does every step, from reading a scan to writing its mask, with the code in `scripts/`.
`network_def` and `models/model.pt` are the trained network alone. It does not normalise, resample
or outline, so it gives no valid result on a raw scan. `configs/metadata.json` describes what it
takes and gives.

The privacy statement is in `privacy.json`.
"""
