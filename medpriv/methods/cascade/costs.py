"""What a cascade's stages take, at most. The window is not known yet, so the largest is assumed."""

from dataclasses import replace

from medpriv.features.settings import FeatureSpec
from medpriv.methods.cascade.request import CHOOSE, FIND, OUTLINE, SURVEY, CascadeRequest
from medpriv.models import cost
from medpriv.models.cascade.layers import outline_sizes
from medpriv.models.cost import Cost, SiteSizes
from medpriv.models.settings import MOST_FLAT_WINDOW, MOST_WINDOW_VOXELS
from medpriv.rounds.plan import Stage

# Seconds for a value of a window: to describe it, and to weigh it in a round.
_DESCRIBING, _WEIGHING = 2e-8, 3e-9
_ZOOMED = 0.6  # The backbone's work on a scan's windows, over that on its whole slices.


def stage_cost(request: CascadeRequest, stage: Stage, site: SiteSizes) -> tuple[Cost, Cost]:
    task, scans = request.task, site.scans
    own = {name: getattr(request, name) for name in ("backbone_sha256", "slice_mm", "components")}
    features = FeatureSpec(whitening_sha256="", channels=range(len(task.channels)), **own)
    reading, tokens = replace(site.reading(task, None), disk=0), site.reading(task, features)
    slices = min(scans.working_shape(task)[2], MOST_FLAT_WINDOW[2])
    voxels = min(MOST_FLAT_WINDOW[0] * MOST_FLAT_WINDOW[1] * slices, 2 * MOST_WINDOW_VOXELS)
    sizes = outline_sizes(task)
    values = voxels * (sizes["guides"] + sizes["local"])
    describing = Cost(values * _DESCRIBING + 20 * cost.CALL, 12 * values).times(scans.count)
    each = Cost(values * _WEIGHING + 8 * cost.CALL).times(scans.count)
    if stage.name == SURVEY:
        return Cost(), reading
    if stage.name == FIND:
        return tokens, Cost(5 * cost.CALL * scans.count)
    if stage.name == OUTLINE:
        kept = Cost(disk=2.5 * values * scans.count)
        return reading.times(4) + tokens.times(_ZOOMED) + describing + kept, each
    return describing.times(3 if stage.name == CHOOSE else 2), each
