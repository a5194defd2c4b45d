"""How much a mask needs a reader's eye, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from medpriv.models.appearance import LAYOUT, Appearance
from medpriv.models.drawing import FAINT, RIVALS, UNSURE, Drawing
from medpriv.models.known import Known
from medpriv.volumes.geometry import Array

# All limits were chosen on training patients, with benchmarks/review.py.
_FOREIGN, _STRANGE = 1.1, 0.85
_FOREIGN_TOKENS = 0.5
_SWAPPED = 4.0
#: How far a scan must pass nearly all public ones.
_NEARLY_ALL, _MORE_HAZE, _MORE_DOUBT, _MORE_CONTACT = 0.95, 0.12, 0.08, 0.2
_SHORT = 0.8  # Of the lower quartile of the public scans' lengths.
_SIGN_WEIGHT = 0.2  # Each sign takes the score this much of the way to 1.
_EDGES = "left or right", "front or back", "top or bottom"
_DOUBTS = {
    UNSURE: "The model is unsure of much of its outline.",
    FAINT: "What was drawn hardly stands out from normal tissue.",
    RIVALS: "Other places look much like what was drawn.",
}


@dataclass(frozen=True)
class Review:
    """What a model has to say about one scan and its mask."""

    #: Between 0 and 1. Look at the highest first. It ranks masks, and is not a probability.
    score: float
    #: One sentence for each thing that is plainly amiss.
    signs: tuple[str, ...] = ()
    #: Why the scan is of another kind than the model knows, even if it was labelled anyway.
    refusal: str | None = None


def review(
    image: torch.Tensor,
    spacing: tuple[float, ...],
    drawing: Drawing,
    known: Known | None,
    channels: Sequence[str],
) -> Review:
    """Judge a prepared scan and its drawing. Without ``known``, only the drawing can be judged."""
    if known is None:  # Only public scans show what is usual, even at the scan's edge.
        return Review(drawing.doubt)
    scan = Appearance.of(image, spacing)
    gaps, strangeness = known.layout_gaps(scan), known.strangeness(drawing.tokens)
    # One channel that is familiar is enough to show the body part.
    anatomy = foreignness(gaps, strangeness.min(), bool(known.tokens.size))
    if max(float(np.linalg.norm(gaps)), anatomy) > _FOREIGN:
        return Review(1.0, refusal=_refusal(gaps, strangeness.min()))
    signs = [
        *_of_scan(scan, known, channels),
        *_cut_off(drawing, _most(known.contacts)),
        *_of_drawing(drawing, known),
    ]
    if foreignness(gaps, strangeness.max(), bool(known.tokens.size)) > _STRANGE:
        signs.append("The scan looks unlike the public scans.")
    return Review(1 - (1 - drawing.doubt) * (1 - _SIGN_WEIGHT) ** len(signs), tuple(signs))


def foreignness(gaps: Array, strangeness: float, has_tokens: bool) -> float:
    """A layout counts half where a backbone has seen the anatomy."""
    layout = float(np.linalg.norm(gaps))
    return max(strangeness, 0) / _FOREIGN_TOKENS + layout / 2 if has_tokens else layout


def _refusal(gaps: Array, strangeness: float) -> str:
    parts = dict(zip(LAYOUT, gaps, strict=True)) | {"anatomy": strangeness / _FOREIGN_TOKENS}
    return (
        "This is another kind of scan than the public ones that the model knows. It differs "
        f"most in: {max(parts, key=parts.__getitem__)}."
    )


def _most(values: Array) -> Array:
    return np.asarray(np.quantile(values, _NEARLY_ALL, axis=0))


def _of_scan(scan: Appearance, known: Known, channels: Sequence[str]) -> Iterator[str]:
    resembled, gain = known.likeliest_order(scan)
    if gain > _SWAPPED:
        moved = (
            f"{channels[a]} looks like {channels[b]}" for a, b in enumerate(resembled) if a != b
        )
        yield f"The sequences may be swapped: {', '.join(moved)}."
    most = _most(known.hazes)
    if scan.haze > most + max(_MORE_HAZE, 0.6 * (most - np.median(known.hazes))):
        yield "The scan is hazier than the public scans, as from motion."
    is_short = scan.lengths < _SHORT * np.quantile(known.lengths, 0.25, axis=0)
    for edge in np.compress(is_short & scan.is_cut, _EDGES):
        yield f"The scan covers less than the public scans, and ends early at its {edge} edge."


def _cut_off(drawing: Drawing, usual: Array) -> Iterator[str]:
    is_cut = (drawing.contacts > usual + _MORE_CONTACT).any(1)
    for edge in np.compress(is_cut, _EDGES):
        yield f"What was drawn is cut off by the scan's {edge} edge."


def _of_drawing(drawing: Drawing, known: Known) -> Iterator[str]:
    if not drawing.mask.any():
        if np.median(known.doubts) < 1:
            yield "Nothing was drawn, although something is in most public scans."
    elif drawing.doubt > _most(known.doubts) + _MORE_DOUBT:
        yield _DOUBTS[max(drawing.doubts, key=drawing.doubts.__getitem__)]
