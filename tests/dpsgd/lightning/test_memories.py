"""A dataset that remembers one patient for the next is refused, whoever that patient is."""

from functools import cache, lru_cache
from types import SimpleNamespace

import pytest
import torch
from monai import data, transforms
from torch.utils.data import DataLoader, Dataset

from medpriv import MedprivError
from tests.dpsgd.support import Follower, followed, nothing_was_charged

COUNT, UNTRIED = 40, 1  # Only 16 patients are tried unless there is a reason for more.
PEAK = 1.0


@pytest.fixture(autouse=True)
def _forget(monkeypatch):
    monkeypatch.setitem(globals(), "PEAK", 1.0)


class Cases(Dataset):
    def __init__(self, transform, outlier):
        self.cases, self.transform = torch.eye(COUNT), transform
        self.cases[outlier] *= 1000

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.transform(self.cases[index])


def train(dataset, module=None):
    return followed(module or Follower(COUNT), dataset, range(COUNT), COUNT)


def by_global(scan):
    global PEAK
    PEAK = max(PEAK, float(scan.max()))
    return scan / PEAK


def by_closure():
    peak = 1.0

    def scale(scan):
        nonlocal peak
        peak = max(peak, float(scan.max()))
        return scan / peak

    return scale


def by_default():
    def scale(scan, peak=[1.0]):  # noqa: B006
        peak[0] = max(peak[0], float(scan.max()))
        return scan / peak[0]

    return scale


def by_tensor():
    peak = torch.ones(())
    return lambda scan: scan / peak.clamp_(min=scan.max())


def by_new_key():
    notes = {}
    return lambda scan: scan / (notes.setdefault("peak", 2) if scan.max() > 9 or notes else 1)


def by_attribute_of(owner):
    def scale(scan):
        owner.peak = max(getattr(owner, "peak", 1.0), float(scan.max()))
        return scan / owner.peak

    return scale


class ByItself:
    peak = 1.0

    def __call__(self, scan):
        self.peak = max(self.peak, float(scan.max()))
        return scan / self.peak


class ByItsList:
    def __init__(self):
        self.peaks = [1.0]

    def __call__(self, scan):
        self.peaks.append(float(scan.max()))
        return scan / max(self.peaks)


SCALES = {
    "global": lambda: by_global,
    "in a Compose": lambda: transforms.Compose([transforms.Lambda(by_global)]),
    "closure": by_closure,
    "default": by_default,
    "tensor": by_tensor,
    "new key": by_new_key,
    "object": lambda: by_attribute_of(SimpleNamespace()),
    "class": lambda: by_attribute_of(type("Notes", (), {})),
    "function": lambda: by_attribute_of(lambda: None),
    "own attribute": ByItself,
    "own list": ByItsList,
}


@pytest.mark.parametrize("outlier", [0, UNTRIED, COUNT - 1])
@pytest.mark.parametrize("name", SCALES)
def test_a_running_scale_is_refused_by_name(name, outlier):
    with pytest.raises(MedprivError, match="(?i)Loading changes (peak|notes)"):
        train(Cases(SCALES[name](), outlier))
    assert nothing_was_charged()


def test_a_running_scale_in_workers_is_refused():
    with pytest.raises(MedprivError, match="Loading changes PEAK"):
        train(DataLoader(Cases(by_global, UNTRIED), num_workers=2))


def test_a_scale_from_the_first_patient_is_refused():
    notes = cache(lambda: [])
    with pytest.raises(MedprivError, match="who was loaded before"):
        train(Cases(lambda scan: notes().append(scan.max()) or scan / notes()[0], 0))


@pytest.mark.parametrize("name", SCALES)
def test_a_step_cannot_read_what_loading_left(name):
    scale = SCALES[name]()
    module = Follower(COUNT)
    module.on_after_batch_transfer = lambda batch, _: scale(batch)
    with pytest.raises(MedprivError, match="changes as the dataset loads"):
        train(Cases(lambda scan: (scale(scan), scan)[1], UNTRIED), module)
    assert nothing_was_charged()


def test_caches_last_and_a_step_may_share_the_datasets_constants():
    reads, kept, gains = [], {}, {"gain": 0.5}

    @lru_cache(COUNT)
    def read(index):
        reads.append(index)
        return torch.eye(COUNT)[index]

    def prepare(index):
        if index not in kept:
            kept[index] = read(index) * gains["gain"]
        return kept[index]

    module = Follower(COUNT)
    module.on_after_batch_transfer = lambda batch, _: batch * gains["gain"]
    total = followed(module, data.Dataset(range(COUNT), prepare), range(COUNT), COUNT, steps=3)
    assert total.tolist() == pytest.approx([0.75] * COUNT)
    assert sorted(reads) == list(range(COUNT))
