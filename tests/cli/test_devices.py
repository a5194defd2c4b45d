import pytest
import torch

from medpriv.support.devices import pick_device
from medpriv.support.errors import MedprivError


def test_a_gpu_is_taken_if_there_is_one_and_a_missing_one_is_named(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    picked = [str(pick_device(name, 2)) for name in ("auto", "gpu", "cuda", "cpu")]
    assert picked == ["cuda:0", "cuda:0", "cuda:0", "cpu"]
    with pytest.raises(MedprivError, match="3 devices are asked for, but this machine has 2"):
        pick_device("auto", 3)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert str(pick_device("auto", 3)) == "cpu"
    with pytest.raises(MedprivError, match="'gpu', but PyTorch finds no such device"):
        pick_device("gpu")
