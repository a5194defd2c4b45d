import csv
import json
import math
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from opacus.accountants import PRVAccountant
from scipy import optimize, stats

from medpriv.cli import main
from medpriv.methods.pate.evidence import Verdict
from medpriv.privacy.ledger import Ledger, ledgers_in
from medpriv.privacy.statement import Statement
from medpriv.volumes.scans import Task

ROOT = Path(__file__).parents[1]
TINY_NETWORK = {"patch": [24, 24], "channels": [4, 8]}
TINY_STUDY = {
    "teachers": {"network": TINY_NETWORK, "training": {"steps": 4, "batch_size": 2}},
    "codec": {"kind": "lowpass", "grid": [12, 12, 8]},
    "model": {"network": TINY_NETWORK, "training": {"steps": 4, "batch_size": 2}},
    "runtime": {"workers": 1},
}
#: Options under which noise is worked out by a formula, which is quick.
UNSAMPLED = ("--dpsgd.schedule=constant", "--dpsgd.sampling_rate=1", "--federated.sampling_rate=1")
DPSGD = ("--method", "dpsgd", *UNSAMPLED)
#: For saving a model that no study made.
NOT_PRIVATE = Statement.without_privacy({"North": 3}).to_json()


def medpriv(*arguments):
    return main([str(argument) for argument in arguments])


def train(config, output, *overrides):
    return medpriv("train", "--config", config, "--output", output, *overrides)


@contextmanager
def own_home(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEDPRIV_HOME", str(folder))
        yield


def spending(folder=None):
    """Return the runs of each site's ledger, by default in the standing record."""
    paths = ledgers_in(Path(folder or os.environ["MEDPRIV_HOME"]), below=True)
    return {path.stem: Ledger(path).runs() for path in paths if path.stem != "study.exposed"}


def stop(*_, **__):
    """Stands in for a function, as if Ctrl-C had come there."""
    raise KeyboardInterrupt


def believe_votes(patch):
    def weigh(votes, *_, **__):
        return Verdict(every := torch.ones_like(votes, dtype=bool), ~every, True)

    patch.setattr("medpriv.methods.pate.labels.weigh", weigh)


def write_backbone(folder, hidden_size=16, patch_size=28):
    """Save a tiny, untrained DINOv2. The same sizes give the same weights."""
    from transformers import Dinov2Config, Dinov2Model  # Slow to import, and few tests need it.

    sizes = {"hidden_size": hidden_size, "patch_size": patch_size, "image_size": 2 * patch_size}
    config = Dinov2Config(**sizes, num_hidden_layers=2, num_attention_heads=1, mlp_ratio=1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        Dinov2Model(config).save_pretrained(folder)
    return folder


def on_backbone(folder, method="probe"):
    """Return the options that train a head. With no floor, even a poor one draws something."""
    return ["--method", method, "--model.backbone.name", folder, "--model.outline.least_score", 0]


def read_statement(run):
    return json.loads((run / "release/privacy.json").read_text())


def files_below(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def masks_below(folder):
    return [name for name in files_below(folder) if name.endswith(".nii.gz")]


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def read_rows(manifest):
    """Return a manifest's rows with absolute paths."""
    rows = read_csv(manifest)
    return [row | {k: str(manifest.parent / row[k]) for k in ("image", "mask")} for row in rows]


def write_rows(path, rows):
    with path.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def independent_epsilon(events, delta):
    """Account without dp_accounting: by the Gaussian-DP formula, or by Opacus if sampled."""
    if all(event["sampling_rate"] == 1 for event in events):
        mu = sum(event["count"] / event["noise_multiplier"] ** 2 for event in events) ** 0.5

        def excess(epsilon):
            tail = stats.norm.logcdf(-epsilon / mu - mu / 2)
            return stats.norm.cdf(-epsilon / mu + mu / 2) - math.exp(epsilon + tail) - delta

        return optimize.brentq(excess, 0, 1000)
    accountant = PRVAccountant()
    accountant.history = [(e["noise_multiplier"], e["sampling_rate"], e["count"]) for e in events]
    return accountant.get_epsilon(delta, eps_error=0.01) - 0.01  # The middle of its interval.


def task_of(classes=1, channels=1):
    return Task(channels=[f"channel{n}" for n in range(channels)], classes=list("abcdef"[:classes]))
