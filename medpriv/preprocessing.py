"""medpriv's own way to read scans, for a pipeline whose network ``medpriv label`` should run."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.networks.nets import DynUNet, SegResNet, UNet
from torch import nn

from medpriv.models.model import Model, ModelSpec
from medpriv.models.network import build_network
from medpriv.models.settings import NetworkSpec
from medpriv.support.errors import MedprivError
from medpriv.volumes.frames import read_frames
from medpriv.volumes.preparing import BACKGROUND, prepare_image, prepare_mask
from medpriv.volumes.scans import Task

_Path = str | PathLike[str]
# Preparing clips the darkest 0.5% of a scan to BACKGROUND. Augmentation may move them a little.
_DARKEST, _LEEWAY = (0.0005, 0.004), 0.25


class Preprocessing:
    """Reads scans for your own training exactly as ``medpriv label`` will read them.

    A network labels well only what was prepared as its training scans were. So build the dataset
    with ``read``, and give the same object to ``DifferentialPrivacy.write_release``.

    Args:
        channels: The names of the sequences, in the network's order.
        classes: The names of the mask's labels 1, 2 and so on. The network has one output for the
            background and one for each class, under a softmax. One class may have a sigmoid.
        patch: The size that the network is trained on. Two lengths mean slices ``[..., z]``.
        spacing: The voxel size in mm along right, anterior and superior. ``None`` keeps the scan's.
    """

    def __init__(
        self,
        channels: Sequence[str],
        classes: Sequence[str],
        patch: Sequence[int],
        spacing: Sequence[float | None] = (None, None, None),
    ) -> None:
        given = {"channels": channels, "classes": classes, "spacing": spacing}
        self._task, self._patch = Task.checked(given, "Preprocessing"), tuple(patch)
        NetworkSpec.checked({"patch": self._patch, "channels": (1, 1)}, "Preprocessing")

    def read(
        self, scan: _Path | Sequence[_Path], mask: _Path | None = None
    ) -> dict[str, torch.Tensor]:
        """Return the ``image`` as (channels, x, y, z), and the mask's ``label`` as (1, x, y, z).

        ``scan`` is a file with every channel, or a list with one for each. The axes point right,
        anterior and superior. Air is -3, which is also the value to pad with, and tissue about 0.
        """
        paths = [Path(each) for each in ([scan] if isinstance(scan, str | PathLike) else scan)]
        task = self._task
        frames, grid = read_frames(paths, len(task.channels))
        if len(frames) > 1:
            raise MedprivError(f"{paths[0]} has {len(frames)} frames. Give each a file of its own.")
        item = {"image": prepare_image(frames[0], grid, task).contiguous()}
        if mask is not None:
            item["label"] = prepare_mask(task.read_mask(Path(mask), grid), grid, task)[None]
        return item

    def model_of(
        self,
        module: nn.Module,
        weights: Mapping[str, Any],
        inputs_of: Callable[[nn.Module], list[torch.Tensor]],
    ) -> Model:
        """For ``write_release``: return the module's network with these weights, as a model."""
        parts = module.named_modules()
        found = [(name, part) for name, part in parts if type(part) in (UNet, SegResNet, DynUNet)]
        if len(found) != 1:
            raise MedprivError(
                "medpriv label runs one of MONAI's UNet, SegResNet and DynUNet, but the module "
                f"holds {len(found)} of them."
            )
        ((name, network),) = found
        inside = set(map(id, network.parameters()))
        theirs = copy.deepcopy(network).cpu().float().eval()
        theirs.load_state_dict({key: weights[f"{name}.{key}"] for key in theirs.state_dict()})
        self._require_same_inputs(inputs_of(network))
        if any(id(weight) not in inside for weight in module.parameters() if weight.requires_grad):
            raise MedprivError(
                f"The module trains weights outside its {type(network).__name__}, which medpriv "
                "label would leave out."
            )
        return self._equivalent(theirs)

    def _require_same_inputs(self, inputs: list[torch.Tensor]) -> None:
        shapes = {tuple(each.shape[1:]) for each in inputs}
        stated = (len(self._task.channels), *self._patch)
        # Whole scans differ in size, and then no patch is the right one.
        fits = (s == stated if len(shapes) == 1 else s[0] == stated[0] for s in shapes)
        if not shapes or not all(fits) or any(len(shape) != len(stated) for shape in shapes):
            raise MedprivError(
                f"Preprocessing's channels and patch make inputs of the shape {stated}, but "
                f"training_step gives the network {sorted(shapes)}."
            )
        if 4 * sum(map(_looks_prepared, inputs)) < len(inputs):
            raise MedprivError(
                "The network's training inputs are not scaled as medpriv label scales a scan, with "
                "air at -3, so its masks would be wrong. Build the dataset with Preprocessing.read "
                "and scale it no further. Or leave out preprocessing=, and run the released "
                "weights in your own pipeline."
            )

    @torch.no_grad()
    def _equivalent(self, theirs: Any) -> Model:
        """Find the built-in network that gives the same output with their weights."""
        task, kind, generator = self._task, type(theirs).__name__, torch.Generator().manual_seed(0)
        specs = list(_specs_like(theirs, self._patch))
        trial = torch.randn(1, len(task.channels), *self._patch, generator=generator)
        expected, state = theirs(trial), theirs.state_dict()
        if (outputs := expected.shape[1]) not in (task.outputs, len(task.classes) + 1):
            raise MedprivError(
                f"The {kind} has {outputs} output(s), but {len(task.classes)} class(es) need "
                f"{len(task.classes) + 1}, with the background first."
            )
        if outputs != task.outputs:  # A softmax of two is a sigmoid of their difference.
            expected = expected.diff(dim=1)
        for spec in specs:
            ours = build_network(spec, task).eval()
            with suppress(RuntimeError, KeyError):  # Its weights have other names or shapes.
                own = ours.state_dict().items()
                ours.load_state_dict({key: _folded(state[key], like) for key, like in own})
                if (ours(trial) - expected).abs().max() <= 1e-4 * expected.abs().max():
                    return Model(ModelSpec(task=task, network=spec), ours)
        raise MedprivError(
            f"No built-in network computes what this {kind} does. They keep MONAI's default "
            "kernels and activations, halve the size at each level, and use instance, group or no "
            "norm: see docs/networks.md. A UNet with residual units needs out_channels=1 for one "
            "class."
        )


def _specs_like(network: Any, patch: tuple[int, ...]) -> Iterator[NetworkSpec]:
    own: dict[str, Any]
    if isinstance(network, UNet):
        own = {"kind": "unet", "channels": network.channels}
        own["residual_units"] = network.num_res_units
    elif isinstance(network, SegResNet):
        channels = [network.init_filters << level for level in range(len(network.blocks_down))]
        own = {"kind": "segresnet", "channels": channels, "blocks": network.blocks_down}
    else:
        own = {"kind": "dynunet", "channels": network.filters}
        own["residual_units"] = int(hasattr(network.bottleneck, "downsample"))
    for norm in ("instance", "group", "none"):
        yield NetworkSpec.checked(own | {"patch": patch, "norm": norm}, "The module's network")


def _folded(weight: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Make a last layer with two outputs give their difference."""
    for axis, lengths in enumerate(zip(weight.shape, like.shape, strict=False)):
        if lengths == (2, 1):
            return weight.diff(dim=axis)
    return weight


def _looks_prepared(batch: torch.Tensor) -> bool:
    darkest = np.quantile(batch.transpose(0, 1).flatten(1).numpy(), _DARKEST, axis=1)
    return bool((np.abs(darkest - BACKGROUND) <= _LEEWAY).all())
