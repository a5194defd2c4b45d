"""The release folder, and keeping IDs out of saved files."""

import json
import pickle
import sys
import warnings
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from monai.data import MetaTensor
from safetensors import safe_open
from safetensors.torch import load_file

from medpriv import BudgetError, MedprivError
from medpriv.privacy.provenance import Provenance
from medpriv.privacy.register import standing_register
from tests.dpsgd.support import Follower, Module, loader, privacy, releases, trainer
from tests.helpers import files_below

IDS = [f"SECRET{number}" for number in range(12)]


def test_a_release_holds_the_weights_that_the_private_fit_left():
    module = Module(learning_rate=0.1)
    module.register_buffer("atlas", MetaTensor(torch.ones(2), meta={"filename_or_obj": "SECRET"}))
    module.tied = module.network.weight
    trainer(callback := privacy(patient_ids=IDS)).fit(module, loader())
    private = module.network.weight.detach().clone()
    trainer().fit(module, loader())
    with pytest.warns(UserWarning, match="have changed"):
        callback.write_release("release/")
    assert files_below(Path("release")) == ["privacy.json", "report.html", "weights.safetensors"]
    module.load_state_dict(load_file("release/weights.safetensors"))
    assert torch.equal(module.network.weight, private)
    assert (
        json.loads(Path("release/privacy.json").read_text()).items() >= callback.statement().items()
    )
    assert "logs" in Path("release/report.html").read_text() and not files_with_ids()
    with pytest.raises(MedprivError, match="not empty"):
        callback.write_release("release")


def released_weight(callback):
    with warnings.catch_warnings(action="error"):
        callback.write_release("release")
    return load_file("release/weights.safetensors")["network.weight"]


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_release_holds_the_fits_own_checkpoint_if_the_module_does(weights_only):
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, save_weights_only=weights_only)
    module, callback = Module(learning_rate=0.1), privacy()
    trainer(callback, saver, enable_checkpointing=True).fit(module, loader())
    last, earlier = module.network.weight.clone(), torch.load("saved/step=3.ckpt")["state_dict"]
    module.load_state_dict(earlier)
    assert torch.equal(released_weight(callback), earlier["network.weight"])
    assert not torch.equal(last, earlier["network.weight"])


def test_a_release_can_be_written_from_a_finished_fits_checkpoint():
    (fit := trainer(privacy())).fit(module := Module(learning_rate=0.1), loader())
    fit.save_checkpoint("last.ckpt")
    trainer(callback := privacy()).fit(Module(), loader(), ckpt_path="last.ckpt")
    assert torch.equal(released_weight(callback), module.network.weight)
    assert callback.statement()["epsilon"] == 8


def test_a_release_can_be_written_after_a_later_fit_was_refused():
    module, callback = Module(learning_rate=0.1), privacy(lifetime_epsilon=8)
    trainer(callback).fit(module, loader())
    with pytest.raises(BudgetError):
        trainer(callback).fit(module, loader())
    assert torch.equal(released_weight(callback), module.network.weight)
    with safe_open("release/weights.safetensors", "pt") as file:
        (made,) = Provenance.in_metadata(file.metadata(), "file")
    assert (made.epsilon, made.study) == (8, callback.statement()["study"])


def test_a_fit_that_failed_or_was_set_aside_has_no_release():
    fault = LambdaCallback(on_train_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer(callback := privacy(), fault).fit(Module(), loader())
    with pytest.raises(MedprivError, match="did not finish"):
        callback.write_release("release")
    trainer(callback).fit(Module(), loader())
    standing_register().put_aside(callback.statement()["study"], "Dr Lee")
    with pytest.raises(MedprivError, match="set aside"):
        callback.write_release("release")
    assert not Path("release").exists()


def files_with_ids():
    return [name for name in files_below(Path()) if b"SECRET" in Path(name).read_bytes()]


class Remembering(Follower):
    def __init__(self, ids=None, callback=None):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.eye(12))


@pytest.mark.parametrize("weights_only", [True, False])
def test_ids_stay_out_of_hyperparameters(weights_only):
    callback = privacy(patient_ids=IDS)
    module = Remembering({"train": list(IDS)}, None if weights_only else callback)
    (fit := trainer(callback, logger=CSVLogger("logs"))).fit(module)
    fit.save_checkpoint("saved.ckpt", weights_only=weights_only)
    assert module.hparams.ids["train"] == IDS and not files_with_ids()
    assert Remembering.load_from_checkpoint("saved.ckpt", weights_only=weights_only).hparams.ids


def test_a_pickled_callback_holds_no_ids_and_still_trains():
    saved = pickle.dumps(privacy(patient_ids=IDS[:6] * 2))
    trainer(callback := pickle.loads(saved)).fit(Module(), loader())
    assert b"SECRET" not in saved and callback.statement()["sites"]["local"]["patients"] == 6


def test_ids_stay_out_of_the_saved_config_of_lightning_cli(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train"])
    arguments = {"epsilon": 8, "delta": 1e-5, "patient_ids": IDS}
    callbacks = [{"class_path": "medpriv.DifferentialPrivacy", "init_args": arguments}]
    settings = {"max_steps": 2, "callbacks": callbacks, "enable_progress_bar": False}
    cli = LightningCLI(Remembering, args={"fit": {"trainer": settings}})
    (saved,) = Path().rglob("config.yaml")
    assert releases(cli.trainer.callbacks[0]) == 2 and not files_with_ids()
    with pytest.raises(MedprivError, match="Give the IDs again"):
        LightningCLI(Remembering, args={"fit": yaml.safe_load(saved.read_text())})
