"""The bytes that pass between the coordinator and each site."""

import math
from typing import NamedTuple

from medpriv.methods.pate.codecs.catalogue import load_codec, make_codec
from medpriv.methods.pate.codecs.settings import PcaSettings
from medpriv.models.network import count_weights
from medpriv.planning.outline import Outline
from medpriv.protocol.pate import voted_shape
from medpriv.volumes.store import HEAD_SHARE

_ENVELOPE = 900  # A message's settings or statement.
_DEFLATED = 0.7  # The share of a scan's bytes that compression leaves.
_USUAL_RANK = 50  # PCA's own is known only once it is fitted.


class Traffic(NamedTuple):
    """Over the whole study, for one site."""

    to_site: float
    from_site: float


def traffic_of(study: Outline) -> Traffic | None:
    """Methods that run only on one machine have none."""
    recipe, task, features = study.recipe, study.task, study.features
    each = 8 if recipe.trust == "secure_sum" else 4
    if recipe.method == "pate":
        shape = tuple(map(round, study.public.working_shape(task)))
        code, carried = _codec_sizes(study, (len(task.classes), *shape))
        if not recipe.teachers.outside:
            values = math.prod(voted_shape(shape, recipe.teachers.network, recipe.codec))
            carried += study.voted_scans * len(task.channels) * values * HEAD_SHARE * _DEFLATED
        if recipe.teachers.weights:
            carried += 4 * count_weights(recipe.teachers.network, task)
        return Traffic(_ENVELOPE + carried, _ENVELOPE + each * study.voted_scans * code)
    if recipe.method == "probe" and features:
        answer = each * len(task.classes) * features.components
        return Traffic(_ENVELOPE + whitening_bytes(study), _ENVELOPE + answer)
    if recipe.method == "federated":
        weights, rounds = count_weights(study.network, task), recipe.model.training.steps
        each = 1 if each == 4 and recipe.federated.compress else each
        out = whitening_bytes(study) + rounds * (_ENVELOPE + 4 * weights)
        return Traffic(out, rounds * (_ENVELOPE / 3 + each * weights))
    return None


def whitening_bytes(study: Outline) -> float:
    return 4 * study.token_width * (study.features.components + 1) if study.features else 0


def _codec_sizes(study: Outline, shape: tuple[int, ...]) -> tuple[int, float]:
    """Return the length of a scan's code, and the bytes of the codec's own weights."""
    settings = study.recipe.codec
    if file := getattr(settings, "file", None):
        codec = load_codec(file)
        return codec.size(shape), sum(weight.nbytes for weight in codec.weights.values())
    if isinstance(settings, PcaSettings):
        rank = settings.rank or _USUAL_RANK
        return shape[0] * rank, 4 * rank * math.prod(settings.grid)
    return make_codec(settings).size(shape), 0
