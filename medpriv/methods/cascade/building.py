"""The coordinator's free work: each next model, made from the last one and the public scans."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from medpriv.coordinator.maker import ModelMaker
from medpriv.methods.cascade import sizing
from medpriv.methods.cascade.fitting import unsure_voxels
from medpriv.models.cascade import layers, linear, redrawing, student
from medpriv.models.cascade.redrawing import Found, View
from medpriv.models.cascade.windows import Finding
from medpriv.models.inference import largest_component, tissue_box
from medpriv.models.model import HeadModel, new_network
from medpriv.models.settings import CascadeSpec, OutlineSpec, TrainingSpec
from medpriv.volumes.preparing import BACKGROUND, prepare_mask, to_labels
from medpriv.volumes.store import StoredScan

#: More public scans than this would add more time and memory than accuracy.
MOST_SCANS = 128
#: A student's first and second lesson, on slices and on 3D windows.
FLAT_LESSONS = TrainingSpec(steps=900, batch_size=8, learning_rate=0.006, mirror=False, jitter=0)
DEEP_LESSONS = FLAT_LESSONS.model_copy(update={"steps": 600, "batch_size": 2})


@dataclass
class Builder:
    """Keeps the public scans' tokens and views, which a resumed run works out again."""

    maker: ModelMaker
    _tokens: dict[int, torch.Tensor] = field(default_factory=dict)
    _views: list[tuple[View, torch.Tensor | None]] = field(default_factory=list)

    @cached_property
    def _chosen(self) -> list[int]:
        """The scans with a usable mask come first."""
        study = self.maker.study
        labelled = {at for at, path in enumerate(study.public_masks) if path}
        return sorted(range(len(study.scans)), key=lambda at: at not in labelled)[:MOST_SCANS]

    def with_window(self, finder: HeadModel, *, is_sometimes_absent: bool) -> HeadModel:
        """Set the finder's threshold, and add a window and an outline that copies the finder's."""
        task, usual = finder.spec.task, finder.spec.outline or OutlineSpec()
        eager = usual.model_copy(update={"least_score": 0})
        peaks, false, spacings, tissues, extents = [], [], [], [], []
        for at in self._chosen:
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
        """Return the public scans' views, each with its true labels if it has usable ones."""
        if not self._views:
            self._views = self._looked(model, model.parts)
        return self._views

    def with_student(self, model: HeadModel, stage: str) -> HeadModel:
        """Teach a student the model's labels, and add a correction that averages the two."""
        assert model.spec.cascade
        study, window, task, scans = (
            self.maker.study,
            model.spec.cascade.window,
            model.spec.task,
            [],
        )
        for view, labels in self.views(model):
            if labels is None:
                labels = to_labels(redrawing.drawn(view, model.parts, window.is_flat, task), task)
                if model.spec.largest_component:
                    labels = torch.from_numpy(largest_component(labels.numpy()))
            scans.append(StoredScan.create(study.scratch, view.image.float(), labels))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.maker.seed)
            taught = _changed(
                model, cascade=model.spec.cascade.model_copy(update={"is_corrected": True})
            )
        own, lessons = taught.layers.student, FLAT_LESSONS if window.is_flat else DEEP_LESSONS
        assert own and taught.layers.correction is not None
        self.maker.teach(own.unet, scans, lessons, window.patch, stage, model.digest())
        self._fit_components(taught, own.eval())
        classes = len(task.classes)
        taught.layers.correction.zero_()[:, 1 : 1 + 2 * classes] = 2 * torch.eye(classes).repeat(
            1, 2
        )
        return taught

    def _found(self, model: HeadModel, at: int) -> Found:
        scan = self.maker.study.scans[at].scan
        image, features = scan.image(), model.features
        if at not in self._tokens:
            slices = features.reader.frame(image, scan.spacing).cut(image, BACKGROUND)
            self._tokens[at] = features.tokens(slices).half()
        return model.find(image, scan.spacing, self._tokens[at].float())

    def _looked(
        self, model: HeadModel, parts: layers.Parts
    ) -> list[tuple[View, torch.Tensor | None]]:
        """The threshold is left out here, so that every public scan has a view."""
        study, task, views = (
            self.maker.study,
            model.spec.task,
            list[tuple[View, torch.Tensor | None]](),
        )
        assert model.spec.outline and model.spec.cascade
        eager = _changed(model, outline=model.spec.outline.model_copy(update={"least_score": 0}))
        for done, at in enumerate(self._chosen, 1):
            path, grid = study.public_masks and study.public_masks[at], study.scans[at].grid
            mask = prepare_mask(task.read_mask_quietly(path, grid)[0], grid, task) if path else None
            found = self._found(eager, at)
            if not found.pieces:  # Even a finder with no direction must leave windows to fit on.
                found.pieces.append(Finding(np.array(found.labels.shape) / 2, np.ones(3)))
            for view in redrawing.look(found, model.spec.cascade.window, task, parts.tokens)[:1]:
                views.append((view, None if mask is None else view.window.labels(mask, task)))
            study.progress("Windows of public scans", done, len(self._chosen))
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

    def _fit_components(self, model: HeadModel, own: student.Student) -> None:
        """Whiten the student's features where it is unsure."""
        assert model.spec.cascade
        rows, views = [], self.views(model)
        for view, _ in views:
            odds, features = redrawing.studied(
                own.decode, view.image, model.spec.cascade.window.is_flat
            )
            voxels, _ = unsure_voxels(
                linear.probabilities(odds, model.spec.task), 20_000 // len(views)
            )
            rows.append(linear.features_at([odds, features], voxels)[:, len(odds) :])
        variances, axes = torch.linalg.eigh(torch.cat(rows).double().T.cov())
        variances, axes = variances[-student.COMPONENTS :], axes[:, -student.COMPONENTS :]
        own.mean[:] = torch.cat(rows).mean(0)
        own.matrix[:] = axes / (variances + 0.01 * variances.mean() + 1e-9).sqrt()


def _changed(model: HeadModel, **changes: object) -> HeadModel:
    """Return a model with other settings, and those of these weights that it has a place for."""
    spec = model.spec.model_copy(update=changes)
    if spec.cascade == model.spec.cascade:
        return HeadModel(spec, model.network, model.features)
    changed = HeadModel(spec, new_network(spec, model.features), model.features)
    changed.network.load_state_dict(model.network.state_dict(), strict=False)
    changed.head.load_state_dict(model.head.state_dict())
    return changed


def candidates(model: HeadModel) -> list[HeadModel]:
    """Return a corrected model's finder, its outline, and itself."""
    assert model.spec.cascade
    outline = model.spec.cascade.model_copy(update={"is_corrected": False})
    return [_changed(model, cascade=None, snap=True), _changed(model, cascade=outline), model]
