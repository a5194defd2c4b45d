"""The callback keeps out those who have withdrawn. Each patient's gradient is their own axis."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

from medpriv import MedprivError
from tests.dpsgd.support import Follower, privacy, trainer, without_noise
from tests.helpers import medpriv


def fit(*callbacks, patients=4, **options):
    module, own = Follower(4), privacy(patients, sampling_rate=1)
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    with without_noise():
        fitting = trainer(own, saver, *callbacks, max_steps=3, enable_checkpointing=True)
        fitting.fit(module, DataLoader(torch.eye(4)[:patients]), **options)
    site = own.statement()["sites"]["local"]
    return module.weight.tolist(), site["patients"], site["epsilon"]


def leave():
    Path("study.yaml").write_text("{}")
    assert medpriv("withdraw", "--config", "study.yaml", "--patient", 3, "--by", "Lee") == 0


def test_a_new_fit_does_not_count_them():
    fit()
    leave()
    with pytest.warns(UserWarning, match="withdrawn: 3"):
        assert fit() == (pytest.approx([1, 1, 1, 0]), 3, 16)


@pytest.mark.parametrize("listed", [4, 3])
def test_a_fit_at_work_stops_and_resumes_with_an_empty_record(listed):
    late = LambdaCallback(on_train_batch_end=lambda *_: leave())
    with pytest.raises(MedprivError, match="withdrawn"):
        fit(late)
    resumed = fit(patients=listed, ckpt_path="saved/step=1.ckpt")
    assert resumed == (pytest.approx([0.75, 0.75, 0.75, 0.25]), 4, 8)
