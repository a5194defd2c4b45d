"""Making each next cascade from the last one and some scans. In a study, those are public."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from medpriv.models.cascade import layers, linear, redrawing, sizing, student
from medpriv.models.cascade.fitting import unsure_voxels
from medpriv.models.cascade.redrawing import Found, View
from medpriv.models.cascade.windows import Finding
from medpriv.models.inference import tissue_box
from medpriv.models.model import HeadModel, ModelSpec, new_network
from medpriv.models.settings import CascadeSpec, OutlineSpec, TrainingSpec, WindowSpec
from medpriv.support.progress import OnStep
from medpriv.volumes.preparing import BACKGROUND
from medpriv.volumes.store import StoredScan

#: More public scans than this would add more time and memory than accuracy.
MOST_SCANS = 128
#: A student's first and second lesson, on slices and on 3D windows.
FLAT_LESSONS = TrainingSpec(steps=900, batch_size=8, learning_rate=0.006, mirror=False, jitter=0)
DEEP_LESSONS = FLAT_LESSONS.model_copy(update={"steps": 600, "batch_size": 2})


@dataclass
class Builder:
    """Keeps its scans' tokens and views, which a resumed run works out again."""

    scans: Sequence[StoredScan]
    on_scan: OnStep
    #: Gives the true labels of the scan at a place, if it has usable ones.
    mask_of: Callable[[int], torch.Tensor | None] = lambda at: None
    _tokens: dict[int, torch.Tensor] = field(default_factory=dict)
    _views: list[tuple[View, torch.Tensor | None]] = field(default_factory=list)

    def with_window(self, finder: HeadModel, *, is_sometimes_absent: bool) -> HeadModel:
        """Set the finder's threshold, and add a window and an outline that copies the finder's."""
        task, usual = finder.spec.task, finder.spec.outline or OutlineSpec()
        eager = usual.model_copy(update={"least_score": 0})
        peaks, false, spacings, tissues, extents = [], [], [], [], []
        for at in range(len(self.scans)):
            found = self._found(_changed(finder, outline=eager, largest_component=True), at)
            spacing, tissue = np.array(found.spacing), tissue_box(found.image, (1, 1, 1))
            peaks.append(float(found.scores.max()))
            false += sizing.false_peaks(found.scores, found.labels, spacing[2])
            spacings.append(spacing)
            tissues.append(spacing * [part.stop - part.start for part in tissue])
            extents.append(spacing * found.pieces[0].extent if found.pieces else tissues[-1])
        least = sizing.least_score(peaks, false, usual.least_score * is_sometimes_absent)
        window = sizing.window_for(*map(np.array, (spacings, tissues, extents)))
        cascade = CascadeSpec(
            window=window, token_width=finder.features.reader.width, is_corrected=False
        )
        outline = eager.model_copy(update={"least_score": least})
        model = _changed(finder, outline=outline, cascade=cascade, snap=False)
        self._fit_zoom(model)
        classes = len(task.classes)
        own = torch.eye(classes)
        model.layers.outline[:, 1 : 1 + 2 * classes] = torch.cat([2 * own, own / 2], 1)
        return model

    def views(self, model: HeadModel) -> list[tuple[View, torch.Tensor | None]]:
        """Return the scans' views, each with its true labels if it has usable ones."""
        if not self._views:
            self._views = self._looked(model, model.parts)
        return self._views

    def _found(self, model: HeadModel, at: int) -> Found:
        scan = self.scans[at]
        image, features = scan.image(), model.features
        if at not in self._tokens:
            slices = features.reader.frame(image, scan.spacing).cut(image, BACKGROUND)
            self._tokens[at] = features.tokens(slices).half()
        return model.find(image, scan.spacing, self._tokens[at].float())

    def _looked(
        self, model: HeadModel, parts: layers.Parts
    ) -> list[tuple[View, torch.Tensor | None]]:
        """The threshold is left out here, so that every scan has a view."""
        task, views = model.spec.task, list[tuple[View, torch.Tensor | None]]()
        assert model.spec.outline and model.spec.cascade
        eager = _changed(model, outline=model.spec.outline.model_copy(update={"least_score": 0}))
        for at in range(len(self.scans)):
            found, mask = self._found(eager, at), self.mask_of(at)
            if not found.pieces:  # Even a finder with no direction must leave windows to fit on.
                found.pieces.append(Finding(np.array(found.labels.shape) / 2, np.ones(3)))
            for view in redrawing.look(found, model.spec.cascade.window, task, parts.tokens)[:1]:
                views.append((view, None if mask is None else view.window.labels(mask, task)))
            self.on_scan(at + 1, len(self.scans))
        return views

    def _fit_zoom(self, model: HeadModel) -> None:
        own, reader = model.layers, model.layers.zoom(model.features.reader).reader
        raw = self._looked(model, replace(model.parts, tokens=reader.tokens))
        count = min(
            layers.COMPONENTS, reader.width, sum(view.tokens[0].numel() for view, _ in raw) - 1
        )
        whitening = reader.whitening_of((view.tokens.movedim(0, 3) for view, _ in raw), count)
        own.mean[:], own.matrix[:, :count] = (
            whitening["whitening.mean"],
            whitening["whitening.matrix"],
        )
        for view, labels in raw:  # Laid out as in ``look``, so a resumed run rounds off the same.
            tokens = (view.tokens.permute(3, 1, 2, 0) - own.mean) @ own.matrix
            self._views.append((replace(view, tokens=tokens.permute(3, 1, 2, 0)), labels))


def lessons_in(window: WindowSpec) -> TrainingSpec:
    return FLAT_LESSONS if window.is_flat else DEEP_LESSONS


def with_student(model: HeadModel, seed: int) -> HeadModel:
    """Return a copy that has a student and a correction. Those that it lacked are untaught."""
    own = model.layers.spec.model_copy(update={"is_corrected": True})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return _rebuilt(model, model.spec.model_copy(update={"cascade": own}))


def take_up_student(model: HeadModel, views: Sequence[View], share: float = 0.5) -> None:
    """Make the correction a mean of the outline and a newly taught student, which has ``share``.

    The student's features are whitened where it is unsure in these views.
    """
    own, correction, task = model.layers.student, model.layers.correction, model.spec.task
    assert own and correction is not None
    rows = []
    for view in views:
        odds, features = redrawing.studied(
            own.eval().decode, view.image.float(), model.layers.spec.window.is_flat
        )
        voxels, _ = unsure_voxels(linear.probabilities(odds, task), 20_000 // len(views))
        rows.append(linear.features_at([odds, features], voxels)[:, len(odds) :])
    variances, axes = torch.linalg.eigh(torch.cat(rows).double().T.cov())
    variances, axes = variances[-student.COMPONENTS :], axes[:, -student.COMPONENTS :]
    own.mean[:] = torch.cat(rows).mean(0)
    own.matrix[:] = axes / (variances + 0.01 * variances.mean() + 1e-9).sqrt()
    each = 4 * torch.eye(len(task.classes))
    correction.zero_()[:, 1 : 1 + 2 * len(each)] = torch.cat([(1 - share) * each, share * each], 1)


def _changed(model: HeadModel, **changes: object) -> HeadModel:
    """Return a model with other settings, and those of these weights that it has a place for."""
    spec = model.spec.model_copy(update=changes)
    if spec.cascade == model.spec.cascade:
        return HeadModel(spec, model.network, model.features)
    return _rebuilt(model, spec)


def _rebuilt(model: HeadModel, spec: ModelSpec) -> HeadModel:
    changed = HeadModel(spec, new_network(spec, model.features), model.features)
    changed.network.load_state_dict(model.network.state_dict(), strict=False)
    changed.head.load_state_dict(model.head.state_dict())
    return changed


def candidates(model: HeadModel) -> list[HeadModel]:
    """Return a corrected model's finder, its outline, and itself."""
    assert model.spec.cascade
    outline = model.spec.cascade.model_copy(update={"is_corrected": False})
    return [_changed(model, cascade=None, snap=True), _changed(model, cascade=outline), model]
