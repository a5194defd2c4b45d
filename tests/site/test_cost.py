from pathlib import Path

import pytest
import torch

from medpriv.models import cost
from medpriv.models.network import build_network
from medpriv.models.settings import NetworkSpec, TrainingSpec
from tests.rounds.support import REQUEST, TASK, altered, coordinate, site, spent


@pytest.mark.parametrize(
    ("network", "training", "spacing", "limit"),
    [
        ({"channels": [1, 512]}, {"batch_size": 4000}, None, "max_memory_gigabytes"),
        ({"channels": [64, 128, 256]}, {"batch_size": 455, "steps": 5000}, None, "max_hours"),
        ({}, {}, 0.22, "max_memory_gigabytes"),
    ],
)
def test_a_small_request_for_huge_work_is_refused(apart, capsys, network, training, spacing, limit):
    def change(body, _):
        body["request"]["teachers"]["network"].update(patch=[96, 96], **network)
        body["request"]["teachers"]["training"].update(training)
        body["request"]["task"]["spacing"] = [spacing] * 3

    apart()
    assert coordinate() == 0
    REQUEST.write_bytes(altered(REQUEST.read_bytes(), change))
    assert site("SiteA") == 2 and limit in capsys.readouterr().err
    assert not Path("answers").exists() and not spent("SiteA")


@pytest.mark.parametrize("patch", [(32, 32), (16, 16, 16)])
def test_the_memory_forecast_covers_what_autograd_keeps(patch):
    spec, kept = NetworkSpec(patch=patch, channels=(4, 64, 8)), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        build_network(spec, TASK)(torch.zeros(32, 2, *patch))
    forecast = cost.training(spec, TrainingSpec(batch_size=32), TASK).memory
    assert 1 < forecast / sum(storage.nbytes() for storage in kept.values()) < 3
