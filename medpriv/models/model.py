"""A trained model and its folder: ``weights.safetensors`` and ``model.json``."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from nibabel.spatialimages import SpatialImage
from safetensors.torch import save

from medpriv.features.settings import FeatureSpec
from medpriv.features.tokens import Features
from medpriv.models.cascade import redrawing
from medpriv.models.cascade.layers import Layers, Parts
from medpriv.models.cascade.linear import Description
from medpriv.models.drawing import Drawing, some_tokens
from medpriv.models.inference import largest_component, predict
from medpriv.models.known import KNOWN_FILE, Known
from medpriv.models.network import build_network, kind_of
from medpriv.models.networks.head import directions_of
from medpriv.models.outlines import lesion_maps
from medpriv.models.review import Review, review
from medpriv.models.settings import CascadeSpec, NetworkSpec, OutlineSpec
from medpriv.models.snapping import snap_to_scan
from medpriv.models.weights import save_weights, tensors_sha256
from medpriv.privacy.provenance import Provenance
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically, write_json
from medpriv.support.spec import Spec, digest
from medpriv.volumes.air import air_warnings
from medpriv.volumes.formats import Source
from medpriv.volumes.formats.nifti import ImageInMemory, to_image
from medpriv.volumes.frames import frames_note, read_frames, require_content
from medpriv.volumes.geometry import Array, Grid
from medpriv.volumes.preparing import BACKGROUND, one_hot, prepare_image, restore_mask
from medpriv.volumes.scans import Task, blank_channels

#: Format 1 has no snapping, backbones, regions or other networks than the U-Net, and 2 no cascade.
FORMAT = 3
WHITENING_FILE = "whitening.safetensors"
Spacing = tuple[float, ...]
_MILLIMETRE = (1.0, 1.0, 1.0)
Scan = str | PathLike[str] | SpatialImage


class ModelSpec(Spec):
    """What a model does, and with what network."""

    task: Task
    network: NetworkSpec
    largest_component: bool = False
    snap: bool = False
    #: For a head on a backbone.
    features: FeatureSpec | None = None
    outline: OutlineSpec | None = None
    #: If set, the head only finds a structure, and further layers redraw it.
    cascade: CascadeSpec | None = None


class Segmenter(ABC):
    """A trained model, which labels scans."""

    spec: ModelSpec
    #: What a head is built on.
    features: Features | None = None
    #: What ordinary scans look like. It changes nothing that is drawn, so no digest covers it.
    known: Known | None = None

    @abstractmethod
    def probabilities(self, image: torch.Tensor, spacing: Spacing = _MILLIMETRE) -> torch.Tensor:
        """Return class probabilities for a prepared image with this voxel size in mm."""

    def draw(self, image: torch.Tensor, spacing: Spacing) -> Drawing:
        """Return ``probabilities`` with what was seen on the way."""
        return Drawing(self.probabilities(image, spacing))

    def examine(
        self, image: torch.Tensor, spacing: Spacing, *, anyway: bool = False
    ) -> tuple[torch.Tensor | None, Review]:
        """Return ``probabilities`` with their review, or None for a scan that is refused."""
        drawing = self.draw(image, spacing)
        verdict = review(image, spacing, drawing, self.known, self.spec.task.channels)
        return None if verdict.refusal and not anyway else drawing.probabilities, verdict

    @abstractmethod
    def to(self, device: torch.device | str) -> None: ...

    @abstractmethod
    def save(self, folder: Path, statement: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def digest(self) -> str: ...

    @abstractmethod
    def networks(self) -> list[tuple["Model", float]]:
        """Return the models with one network each of which this is the mean, with their shares."""

    def label(self, scan: Scan | Sequence[Scan], *, anyway: bool = False) -> nib.Nifti1Image:
        """Return a scan's mask on its own grid, with the values that ``medpriv label`` writes.

        It spends no privacy. The mask is as private as the scan: the guarantee covers the patients
        whom the model was trained on, not the one who is labelled.

            model.label(["t1.nii.gz", "flair.nii.gz"]).to_filename("mask.nii.gz")

        Args:
            scan: A path or a nibabel image that holds every channel, or a list with one for each
                sequence, in the order of ``spec.task.channels``. A path may name a NIfTI, NRRD or
                MetaImage file, a folder with one DICOM series, or any file of a series. A model of
                one channel labels each frame of a 4D cine, and returns a 4D mask.
            anyway: Label even a scan of another kind than the model knows. That, and any other
                reason to doubt the mask, is given as a warning.

        Raises:
            MedprivError: If the scan cannot be read, does not fit the model, or is refused.
        """
        given: Sequence[Any] = scan if isinstance(scan, list | tuple) else [scan]
        if not given or not all(isinstance(part, str | PathLike | SpatialImage) for part in given):
            raise MedprivError("label takes a path or a nibabel image, or a list of them.")
        sources: list[Source] = [
            ImageInMemory(part) if isinstance(part, SpatialImage) else Path(part) for part in given
        ]
        task = self.spec.task
        frames, grid = read_frames(sources, len(task.channels))
        masks, doubts = [], [frames_note(sources[0], len(frames))] if frames[1:] else []
        for number, values in enumerate(frames, 1):
            require_content(sources[0], number, values)
            image = prepare_image(values, grid, task)
            found, verdict = self.examine(image, grid.spacing_at(image.shape[1:]), anyway=anyway)
            if found is None:
                raise MedprivError(f"{verdict.refusal} To label it all the same, pass anyway=True.")
            doubts += [*scan_warnings(values, grid, sources), verdict.refusal or "", *verdict.signs]
            masks.append(task.to_numbers(self.labels(found, image, grid)))
        for warning in dict.fromkeys(filter(None, doubts)):
            warnings.warn(warning, stacklevel=2)
        mask = to_image(np.stack(masks, 3) if masks[1:] else masks[0], grid)
        return nib.Nifti1Image(mask.dataobj, mask.header.get_best_affine(), mask.header)

    def segment(self, values: Array, grid: Grid) -> Array:
        """Return the labels of a raw scan, on its own grid. No scan is refused."""
        image = prepare_image(values, grid, self.spec.task)
        return self.labels(self.probabilities(image, grid.spacing_at(image.shape[1:])), image, grid)

    def labels(self, probabilities: torch.Tensor, image: torch.Tensor, grid: Grid) -> Array:
        task = self.spec.task
        if self.spec.snap:
            snapped = snap_to_scan(probabilities, image, grid.spacing_at(image.shape[1:]), task)
            probabilities = one_hot(torch.from_numpy(snapped), task)
        labels = restore_mask(probabilities, grid, task)
        return largest_component(labels) if self.spec.largest_component else labels

    def _describe(self, folder: Path, statement: Mapping[str, Any], **more: Any) -> None:
        # The guarantee is repeated here because the folder is often copied without privacy.json.
        privacy = {key: statement[key] for key in ("private", "epsilon", "delta")}
        content = {"format": FORMAT, **self.spec.model_dump(mode="json"), "privacy": privacy}
        content["made_by"] = {
            key: statement[key] for key in ("study", "includes") if key in statement
        }
        write_json(folder / "model.json", content | more)


class Model(Segmenter):
    """A model with one network."""

    def __init__(self, spec: ModelSpec, network: torch.nn.Module) -> None:
        self.spec, self.network = spec, network

    def probabilities(self, image: torch.Tensor, spacing: Spacing = _MILLIMETRE) -> torch.Tensor:
        return predict(self.network, image, self.spec.network.patch, self.spec.task)

    def to(self, device: torch.device | str) -> None:
        self.network.to(device)

    def digest(self) -> str:
        return digest([self.spec.digest(), tensors_sha256(self.network.state_dict())])

    def networks(self) -> list[tuple["Model", float]]:
        return [(self, 1.0)]

    def save(self, folder: Path, statement: Mapping[str, Any]) -> None:
        if not all(weight.isfinite().all() for weight in self.network.parameters()):
            raise MedprivError("Training diverged. Lower model.training.learning_rate.")
        stated = Provenance.stated_in(statement, folder)
        save_weights(self.network, folder / "weights.safetensors", stated.metadata())
        entry = kind_of(self.spec.network).describe(self.spec.network, self.spec.task)
        if self.known:
            write_atomically(folder / KNOWN_FILE, self.known.to_bytes())
            entry = entry | {"knows_scans": len(self.known.hazes)}
        self._describe(folder, statement, **entry)


class HeadModel(Model):
    """A linear head on a frozen backbone, alone or as a cascade's finder.

    Its folder holds the backbone too.
    """

    features: Features

    def __init__(self, spec: ModelSpec, network: torch.nn.Module, features: Features) -> None:
        super().__init__(spec, network)
        self.features = features

    @property
    def head(self) -> torch.nn.Module:
        return self.layers.finder if self.spec.cascade else self.network

    @property
    def layers(self) -> Layers:
        assert isinstance(self.network, Layers)
        return self.network

    @property
    def parts(self) -> Parts:
        return self.layers.parts(self.features.reader)

    def scores(
        self, image: torch.Tensor, spacing: Spacing, tokens: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return the head's (classes, x, y, z) scores. The scan's ``tokens`` may be known."""
        frame = self.features.reader.frame(image, spacing)
        if tokens is None:
            tokens = self.features.tokens(frame.cut(image, BACKGROUND))
        return frame.spread((tokens @ directions_of(self.head, self.spec.task).T).movedim(3, 0))

    def probabilities(self, image: torch.Tensor, spacing: Spacing = _MILLIMETRE) -> torch.Tensor:
        return self.draw(image, spacing).probabilities

    def draw(self, image: torch.Tensor, spacing: Spacing) -> Drawing:
        reader, parts = self.features.reader, self.parts if self.spec.cascade else None
        frame = reader.frame(image, spacing)
        tokens = reader.tokens(frame.cut(image, BACKGROUND))
        seen = some_tokens(tokens, frame.tissue(image, tokens.shape[1]), len(reader.channels))
        scores = self.scores(image, spacing, self.features.whitened(tokens))
        return Drawing(outlined(self.spec, image, spacing, scores, parts), scores, seen)

    def find(self, image: torch.Tensor, spacing: Spacing, tokens: torch.Tensor) -> redrawing.Found:
        return _find(self.spec, image, spacing, self.scores(image, spacing, tokens))

    def look(self, found: redrawing.Found) -> list[redrawing.View]:
        return redrawing.look(found, self.layers.spec.window, self.spec.task, self.parts.tokens)

    def describe(self, view: redrawing.View) -> Description:
        """Return what a cascade's last head is told of a view."""
        return redrawing.described(
            view, self.parts, self.layers.spec.window.is_flat, self.spec.task
        )

    def viewing_digest(self) -> str:
        """Identify all that a cascade's views depend on."""
        tensors, window = self.head.state_dict(), None
        if self.spec.cascade:
            window = self.spec.cascade.window.digest()
            tensors |= self.layers.zoom(self.features.reader).whitening
        specs = self.spec.task, self.features.spec, self.spec.outline or OutlineSpec()
        settings = [own.digest() for own in specs]
        return digest([*settings, self.spec.largest_component, window, tensors_sha256(tensors)])

    def to(self, device: torch.device | str) -> None:
        self.features.reader.backbone.network.to(device)

    def save(self, folder: Path, statement: Mapping[str, Any]) -> None:
        write_atomically(folder / WHITENING_FILE, save(self.features.whitening))
        self.features.reader.backbone.save(folder / "backbone")
        super().save(folder, statement)


class AveragedModel(Segmenter):
    """The weighted mean of several models' probabilities. Each is saved in a folder of its own."""

    def __init__(
        self, members: Sequence[Segmenter], weights: Sequence[float], names: Sequence[str]
    ) -> None:
        self.members, self.weights, self.names = members, weights, names
        self.spec, self.features = members[0].spec, members[0].features
        self.known = next((member.known for member in members if member.known), None)
        for name, member in zip(names, members, strict=True):
            if member.spec.task != self.spec.task:
                raise MedprivError(
                    f"{name} and {names[0]} differ in channels, classes or spacing, so they cannot "
                    "be used together."
                )

    def probabilities(self, image: torch.Tensor, spacing: Spacing = _MILLIMETRE) -> torch.Tensor:
        return self.draw(image, spacing).probabilities

    def draw(self, image: torch.Tensor, spacing: Spacing) -> Drawing:
        drawings = (member.draw(image, spacing) for member in self.members)
        shares = [weight / sum(self.weights) for weight in self.weights]
        knowing = next((at for at, own in enumerate(self.members) if own.known), 0)
        return Drawing.mean_of(drawings, shares, knowing)

    def to(self, device: torch.device | str) -> None:
        for member in self.members:
            member.to(device)

    def digest(self) -> str:
        own = [] if self.spec == self.members[0].spec else [self.spec.digest()]  # As with --snap.
        return digest([*(member.digest() for member in self.members), *self.weights, *own])

    def networks(self) -> list[tuple[Model, float]]:
        pairs, total = zip(self.members, self.weights, strict=True), sum(self.weights)
        return [(m, share * w / total) for member, w in pairs for m, share in member.networks()]

    def save(self, folder: Path, statement: Mapping[str, Any]) -> None:
        for name, member in zip(self.names, self.members, strict=True):
            member.save(folder / name, statement)
        self._describe(folder, statement, members=dict(zip(self.names, self.weights, strict=True)))


def outlined(
    spec: ModelSpec,
    image: torch.Tensor,
    spacing: Spacing,
    scores: torch.Tensor,
    parts: Parts | None,
) -> torch.Tensor:
    """Turn a head's scores into class probabilities. A cascade needs its ``parts`` for that."""
    if not (spec.cascade and parts):
        return lesion_maps(
            scores, spec.outline or OutlineSpec(), spec.task, single=spec.largest_component
        )
    found, window = _find(spec, image, spacing, scores), spec.cascade.window
    views = redrawing.look(found, window, spec.task, parts.tokens)
    return redrawing.redraw(found.labels, views, parts, window.is_flat, spec.task)


def _find(
    spec: ModelSpec, image: torch.Tensor, spacing: Spacing, scores: torch.Tensor
) -> redrawing.Found:
    outline = spec.outline or OutlineSpec()
    return redrawing.find(image, spacing, scores, outline, spec.task, single=spec.largest_component)


def new_network(spec: ModelSpec, features: Features | None = None) -> torch.nn.Module:
    """Build a model's network, without its weights."""
    network = build_network(spec.network, spec.task)
    if not spec.cascade:
        return network
    if not features or features.reader.width != spec.cascade.token_width:
        raise MedprivError("its cascade does not fit its backbone")
    return Layers(network, spec.cascade, spec.task)


def scan_warnings(values: Array, grid: Grid, sources: Sequence[Source]) -> list[str]:
    """Say how a scan was read, and what in it may mislead a model."""
    return [*grid.notes, *blank_channels(values, sources), *air_warnings(values, sources)]
