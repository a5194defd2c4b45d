"""The baselines of features.py: each job's bare core, done in the usual way with a library."""

import sqlite3
import urllib.request
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from clustering_masks import staple as staple
from lightning import LightningModule, Trainer
from monai import metrics
from monai.losses import DiceCELoss
from opacus.accountants.utils import get_noise_multiplier
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from transformers import Dinov2Model
from transformers.utils.logging import disable_progress_bar

from medpriv.models.model import Model, ModelSpec
from medpriv.models.network import build_network
from medpriv.models.settings import NetworkSpec
from medpriv.support.chatter import quiet_lightning
from medpriv.volumes.manifest import Case
from medpriv.volumes.scans import Task

BATCH = 16
_SLICES = 26  # A phantom is 128 mm high.
TASK = Task(channels=("t1", "flair"), classes=("lesion",))
TOKENS, DINO = "DINOv2 on the slices", "nibabel, transformers.models.dinov2.modeling_dinov2"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # The desk is on loopback.


def read(files: Iterable[Path]) -> list[torch.Tensor]:
    return [torch.from_numpy(nib.load(file).get_fdata(dtype=np.float32)) for file in files]


def read_tables(path: Path) -> None:
    with closing(sqlite3.connect(path)) as database:
        for (name,) in [*database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]:
            database.execute(f"SELECT * FROM {name}").fetchall()


def calibrate(patients: int) -> None:
    rate = BATCH / patients
    get_noise_multiplier(target_epsilon=8, target_delta=1e-5, sample_rate=rate, steps=200)


def noisy_sums(patients: int, length: int = 1000) -> None:
    for vectors in torch.randn(2, patients, length):
        vectors.renorm(2, 0, 1).sum(0).add(torch.randn(length))


def unet(network: dict[str, Any]) -> torch.nn.Module:
    return build_network(NetworkSpec(**network), TASK)


def saved_unet(network: dict[str, Any], folder: Path) -> Path:
    spec = ModelSpec(task=TASK, network=NetworkSpec(**network))
    Model(spec, unet(network)).save(folder, {"private": False, "epsilon": None, "delta": None})
    return folder


def slices(cases: Sequence[Case]) -> TensorDataset:
    """Return the middle slice of each case and of its mask, at 48 x 48."""
    pairs = []
    for image, mask in (read([*case.images, case.mask]) for case in cases):
        both = torch.cat([(image - image.mean()) / image.std(), mask[..., None]], -1)
        middle = both[:, :, both.shape[2] // 2].permute(2, 0, 1)
        pairs.append(functional.interpolate(middle[None], 48))
    return TensorDataset(*torch.cat(pairs).split([2, 1], 1))


class _Module(LightningModule):
    def __init__(self, network: dict[str, Any]) -> None:
        super().__init__()
        self.network, self.loss = unet(network), DiceCELoss(sigmoid=True)

    def training_step(self, batch: list[torch.Tensor], _: int) -> torch.Tensor:
        return self.loss(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def fit(
    network: dict[str, Any], data: TensorDataset, steps: int, *callbacks: Any, batch: int = BATCH
) -> None:
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    if len(data) < batch:
        data = TensorDataset(*(each.repeat(batch, 1, 1, 1) for each in data.tensors))
    with quiet_lightning():
        trainer = Trainer(max_steps=steps, callbacks=[*callbacks], **dict.fromkeys(off, False))
        trainer.fit(_Module(network), DataLoader(data, batch, shuffle=True, drop_last=True))


def backbone(name: str) -> torch.nn.Module:
    disable_progress_bar()
    return Dinov2Model.from_pretrained(name).eval()


@torch.no_grad()
def tokens(name: str, files: Iterable[Path]) -> None:
    """Pass FLAIR slices through the backbone: 224 x 224 and 5 mm apart, as a head's are."""
    network = backbone(name)
    for image in read(files):
        flair = image[..., 1].permute(2, 0, 1) / image.max()
        resized = functional.interpolate(flair[None, None], (_SLICES, 224, 224), mode="trilinear")
        for batch in resized[0].transpose(0, 1).split(BATCH):
            network(batch.expand(-1, 3, -1, -1))


def score(pairs: Iterable[tuple[Path, Path]]) -> None:
    for pair in pairs:
        drawn, true = (mask[None, None] for mask in read(pair))
        metrics.compute_dice(drawn, true)
        metrics.compute_hausdorff_distance(drawn, true, True, percentile=95, spacing=(1, 1, 3))
        metrics.compute_average_surface_distance(drawn, true, True, True, spacing=(1, 1, 3))


def _onnx(network: torch.nn.Module, shape: tuple[int, ...], path: Path) -> None:
    torch.onnx.export(network.eval(), (torch.zeros(shape),), path, verbose=False)


def _weights(network: torch.nn.Module, _: tuple[int, ...], path: Path) -> None:
    torch.save(network.state_dict(), path)


SAVERS = {"onnx": ("torch.onnx.export", _onnx), "bundle": ("torch.save", _weights)}
