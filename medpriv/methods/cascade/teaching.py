"""The coordinator's free work on the public scans: their windows, and a student."""

from functools import partial

import torch

from medpriv.coordinator.maker import ModelMaker
from medpriv.coordinator.public import PublicStudy
from medpriv.models.cascade import building, redrawing
from medpriv.models.inference import largest_component
from medpriv.models.model import HeadModel
from medpriv.volumes.preparing import prepare_mask, to_labels
from medpriv.volumes.store import StoredScan


def public_builder(study: PublicStudy) -> building.Builder:
    """The scans with a usable mask come first."""
    paths = {at: path for at, path in enumerate(study.public_masks) if path}
    chosen = sorted(range(len(study.scans)), key=lambda at: at not in paths)[: building.MOST_SCANS]

    def mask_of(place: int) -> torch.Tensor | None:
        path, grid, task = paths.get(chosen[place]), study.scans[chosen[place]].grid, study.task
        return prepare_mask(task.read_mask_quietly(path, grid)[0], grid, task) if path else None

    scans = [study.scans[at].scan for at in chosen]
    return building.Builder(scans, partial(study.progress, "Windows of public scans"), mask_of)


def with_taught_student(
    model: HeadModel, builder: building.Builder, maker: ModelMaker, stage: str
) -> HeadModel:
    """Teach a student the model's labels, and add a correction that averages the two."""
    window, task, scans = model.layers.spec.window, model.spec.task, []
    for view, labels in builder.views(model):
        if labels is None:
            labels = to_labels(redrawing.drawn(view, model.parts, window.is_flat, task), task)
            if model.spec.largest_component:
                labels = torch.from_numpy(largest_component(labels.numpy()))
        scans.append(StoredScan.create(maker.study.scratch, view.image.float(), labels))
    taught, lessons = building.with_student(model, maker.seed), building.lessons_in(window)
    assert taught.layers.student
    maker.teach(taught.layers.student.unet, scans, lessons, window.patch, stage, model.digest())
    building.take_up_student(taught, [view for view, _ in builder.views(model)])
    return taught
