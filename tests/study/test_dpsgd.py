import signal
from itertools import count

import nibabel as nib
import numpy as np
import pytest
import torch

from medpriv.dpsgd.lightning.stepper import Stepper
from medpriv.models.loading import load_model
from medpriv.privacy.ledger import Ledger
from tests.helpers import DPSGD, independent_epsilon, medpriv, read_statement, train


def test_pooled_training_is_one_site_and_says_so(config, tmp_path, capsys):
    assert train(config, tmp_path, *DPSGD, "--dpsgd.sampling_rate", 0.25) == 0
    statement = read_statement(tmp_path)
    ((name, site),) = statement["sites"].items()
    assert (name, site["patients"], statement["private"]) == ("pooled", 6, True)
    assert 7.8 < independent_epsilon(site["events"], 1e-5) <= statement["epsilon"] == 8
    assert statement["limits"][0] in capsys.readouterr().out


def test_each_sites_model_is_released_and_label_averages_them(config, cohort, tmp_path):
    assert train(config, tmp_path, *DPSGD, "--dpsgd.per_site") == 0
    assert [site["epsilon"] for site in read_statement(tmp_path)["sites"].values()] == [8, 8]
    folder, image = tmp_path / "release/model", torch.randn(2, 24, 24, 3)
    members = [folder / "sitea", folder / "siteb"]
    mean = sum(load_model(member).probabilities(image) for member in members) / 2
    assert torch.allclose(load_model(folder).probabilities(image), mean)
    scan = next((cohort.parent / "images/test").iterdir())
    for name, models in (("one", [folder]), ("two", members)):
        assert (
            medpriv("label", "--input", scan, "--output", tmp_path / name, "--model", *models) == 0
        )
    assert np.array_equal(*(nib.load(tmp_path / n / scan.name).dataobj for n in ("one", "two")))


@pytest.mark.parametrize("schedule", ["pur", "constant"])
def test_a_run_without_a_checkpoint_goes_on_from_the_ledger(
    config, tmp_path, home, monkeypatch, schedule
):
    steps = count()

    def failing(*_):
        if next(steps) == 2:
            raise OSError("disk full")

    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "prepare", failing)
        assert train(config, tmp_path, *DPSGD, "--dpsgd.schedule", schedule) == 2
    assert train(config, tmp_path, *DPSGD, "--dpsgd.schedule", schedule) == 0
    (run,) = Ledger(home / "ledgers/study.pooled.ledger").runs()
    assert sum(event.count for event in run.events) == 4


def test_a_control_reads_no_patient(config, tmp_path, monkeypatch):
    monkeypatch.setattr("medpriv.site.data.store_case", None)
    assert train(config, tmp_path, *DPSGD, "--control") == 0
    assert read_statement(tmp_path)["control"]


def test_an_interrupted_run_ends_with_all_its_steps(config, tmp_path, monkeypatch):
    steps = count()

    def interrupting(*_):
        if next(steps) == 3:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "prepare", interrupting)
        assert train(config, tmp_path, *DPSGD) == 130
    assert train(config, tmp_path, *DPSGD) == 0
    (checkpoint,) = tmp_path.glob("private/checkpoints/*")
    assert torch.load(checkpoint)["global_step"] == 4
