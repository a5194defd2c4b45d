import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from tests.dpsgd.lightning.test_validation import BY_PATIENT, Scored, scans, validated
from tests.dpsgd.support import Module, loader, privacy, releases, trainer

pytestmark = pytest.mark.slow
PATIENTS = 10


class Counting(Module):
    """Entry i of the gradient counts patient i; the other entries are pure noise."""

    def __init__(self):
        super().__init__(torch.nn.Linear(PATIENTS, 1, bias=False), learning_rate=0.1)
        self.unused = torch.nn.Parameter(torch.zeros(20_000))

    def training_step(self, batch, index):
        if batch.sum() == 1:  # Not a made-up batch.
            with Path(f"seen{self.global_rank}").open("a") as file:
                print(int(batch.argmax()), file=file)
        return self.network(batch).sum()

    def on_train_end(self):
        torch.save((self.gradients, self.state_dict()), f"rank{self.global_rank}")


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")


class SplitsOnItsOwn(Counting):
    """The processes differ in one patient only, at an index that no trial picks."""

    def train_dataloader(self):
        items = torch.eye(64)[:, :PATIENTS] + torch.arange(64)[:, None]
        items[61] += self.global_rank
        return DataLoader(items)


def test_processes_that_differ_in_their_items_are_refused():
    fit = trainer(privacy(64, ledger="site.ledger"), devices=2, strategy="ddp_spawn")
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="seed any random split"):
        fit.fit(SplitsOnItsOwn())
    assert not Path("site.ledger").exists()


class ScoredAndSaved(Scored):
    def on_train_end(self):
        torch.save(self.means, f"rank{self.global_rank}")


def test_two_processes_score_each_validation_patient_once_and_alone():
    callback, saver = validated(validation_epsilon=1e6), ModelCheckpoint("saved", monitor="dice")
    options = {"devices": 2, "strategy": "ddp_spawn", "enable_checkpointing": True}
    trainer(callback, saver, max_steps=3, **options).fit(ScoredAndSaved(), loader(), scans())
    first, second = (torch.load(f"rank{rank}") for rank in range(2))
    assert first == second == [pytest.approx(BY_PATIENT, abs=0.005)]
    callback.write_release("release", checkpoint=saver.best_model_path)
    assert callback.statement()["validation"]["local"]["patients"] == 3


class Pooling(Scored):
    """Sums its scores over the processes, as plain DDP code does."""

    def on_validation_epoch_end(self):
        torch.distributed.all_reduce(total := torch.cat(self.outputs).sum())
        self.log("listed", total)


class PoolingInTraining(Scored):
    def training_step(self, batch, index):
        torch.distributed.all_reduce(batch["label"])
        return super().training_step(batch, index)


@pytest.mark.parametrize("module", [Pooling, PoolingInTraining])
def test_a_step_that_calls_torch_distributed_itself_is_refused(module):
    own = {"validation_ids": [*"aabcd"], "validation_metrics": {"listed": (0, 9)}}
    fit = trainer(validated(sampling_rate=1, **own), devices=2, strategy="ddp_spawn", max_steps=1)
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="several processes"):
        fit.fit(module(), loader(), scans())
    assert not Path("site.ledger").exists()


def test_two_processes_shard_the_patients_and_add_noise_once():
    callback = privacy(PATIENTS, seed=0, sampling_rate=1, epsilon=500, schedule="geometric")
    fit = trainer(callback, devices=2, strategy="ddp_spawn", max_steps=3)
    fit.fit(module := Counting(), DataLoader(torch.eye(PATIENTS)))

    seen = [[int(line) for line in Path(f"seen{rank}").read_text().split()] for rank in range(2)]
    # Each process first rehearses with one patient.
    assert sorted(seen[0][1:] + seen[1][1:]) == sorted([*range(PATIENTS)] * 3)
    assert not set(seen[0][1:]) & set(seen[1][1:])
    (gradients, first), (_, second) = (torch.load(f"rank{rank}") for rank in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
    with pytest.warns(UserWarning, match="another process"):
        callback.write_release("release")
    assert torch.equal(load_file("release/weights.safetensors")["unused"], first["unused"])
    site = callback.statement()["sites"]["local"]
    assert (releases(callback), site["patients"]) == (3, PATIENTS)
    for gradient, event in zip(gradients, site["events"], strict=True):
        noise, counts = (gradient * PATIENTS).split([20_000, PATIENTS])
        assert noise.std() == pytest.approx(event["noise_multiplier"], rel=0.03)
        assert (counts - 1).abs().max() < 6 * event["noise_multiplier"] < 0.6

    # This process has met neither the fit nor its patients.
    fit.save_checkpoint("after.ckpt")
    assert list(torch.load("after.ckpt")["medpriv"]["releases"].values()) == [3]
    others = privacy(PATIENTS, cohort="others")
    trainer(others, max_steps=1).fit(module, DataLoader(torch.eye(PATIENTS)))
    assert others.statement()["epsilon"] == 508
