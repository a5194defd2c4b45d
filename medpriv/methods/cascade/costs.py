"""What a cascade's stages take. A site must agree to that before the windows are known."""

import math
from dataclasses import replace

from medpriv.features.settings import FeatureSpec
from medpriv.methods.cascade.request import CHOOSE, FIND, OUTLINE, SURVEY, CascadeRequest
from medpriv.models import cost
from medpriv.models.cascade.layers import outline_sizes
from medpriv.models.cascade.windows import MOST_WINDOWS
from medpriv.models.cost import Cost, SiteSizes
from medpriv.models.settings import (
    MOST_FLAT_WINDOW,
    MOST_WINDOW_VOXELS,
    WINDOW_STEP,
    NetworkSpec,
    WindowSpec,
)
from medpriv.rounds.plan import Stage

#: As wide as a student.
STUDENT = NetworkSpec(
    kind="dynunet", patch=MOST_FLAT_WINDOW[:2], channels=(16, 32, 64, 96), residual_units=0
)
# Seconds for a value of a window: to describe it, and to weigh it in a round.
_DESCRIBING, _WEIGHING = 2e-8, 3e-9
_ZOOMED = 0.6  # The backbone's usual work on a scan's windows, over that on its whole slices.
_SIDE, _WHOLE = 2 * WINDOW_STEP, (None, None, None)
# The windows with the most voxels and with the most tokens.
_LARGEST = (
    WindowSpec(size_mm=_WHOLE, shape=MOST_FLAT_WINDOW, is_flat=True),
    WindowSpec(
        size_mm=_WHOLE,
        shape=(_SIDE, _SIDE, MOST_WINDOW_VOXELS // _SIDE**2 // WINDOW_STEP * WINDOW_STEP),
        is_flat=False,
    ),
)


def stage_cost(request: CascadeRequest, stage: Stage, site: SiteSizes) -> tuple[Cost, Cost]:
    task, scans, shape = request.task, site.scans, site.scans.working_shape(request.task)
    own = {name: getattr(request, name) for name in ("backbone_sha256", "slice_mm", "components")}
    features = FeatureSpec(whitening_sha256="", channels=range(len(task.channels)), **own)
    reading, tokens = replace(site.reading(task, None), disk=0), site.reading(task, features)
    if stage.name == SURVEY:
        return Cost(), reading
    if stage.name == FIND:  # Tokens are kept in half precision.
        return replace(tokens, disk=0.6 * tokens.disk), Cost(5 * cost.CALL * scans.count)
    windows, voxels, zoomed = _windows(request, features, site)
    sizes, plane = outline_sizes(task), STUDENT.patch
    values = voxels * (sizes["guides"] + sizes["local"])
    # A window is resampled by a square matrix for each axis of the scan.
    memory = 12 * values + 8 * max(shape) ** 2
    describing = Cost(values * _DESCRIBING + 20 * cost.CALL, memory).times(windows)
    each = Cost(values * _WEIGHING + 8 * cost.CALL).times(windows)
    if stage.name == OUTLINE:
        kept = Cost(disk=2.5 * values * windows)
        return reading.times(4) + zoomed + describing + kept, each
    studying = cost.inference(STUDENT, (*plane, voxels / math.prod(plane)), task, site.threads)
    correcting = describing.times(2) + studying.times(windows)
    return correcting + (describing + reading.times(2) if stage.name == CHOOSE else Cost()), each


def _windows(
    request: CascadeRequest, features: FeatureSpec, site: SiteSizes
) -> tuple[int, float, Cost]:
    """Return a site's number of windows, the voxels of each, and the backbone's work on all."""
    task, scans, backbone = request.task, site.scans, site.backbone(request.backbone_sha256)
    whole = cost.describing(backbone, features, scans, task, site.threads)
    if site.is_usual:
        slices = min(scans.working_shape(task)[2], MOST_FLAT_WINDOW[2])
        voxels = min(math.prod(MOST_FLAT_WINDOW[:2]) * slices, 2 * MOST_WINDOW_VOXELS)
        return scans.count, voxels, replace(whole, disk=0).times(_ZOOMED * scans.count)
    tokens = max(len(own.shown(own.shape[2])) * own.cells**2 for own in _LARGEST)
    share = tokens / (cost.shown_slices(features, scans, task) * backbone.cells**2)
    one = Cost(
        share * whole.seconds, whole.memory + 10 * tokens * backbone.width * len(task.channels)
    )
    windows = MOST_WINDOWS * scans.count
    return windows, max(math.prod(own.shape) for own in _LARGEST), one.times(windows)
