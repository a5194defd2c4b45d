import pytest
import torch

from medpriv.features.backbone import load_backbone
from medpriv.features.tokens import Features, Reader
from medpriv.methods.probe.request import ProbeRequest
from medpriv.site.data import SiteData
from medpriv.support.progress import no_progress
from medpriv.volumes.manifest import read_manifest
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from medpriv.volumes.store import store_case
from tests.helpers import task_of
from tests.rounds.support import TERMS, Hospital

TASK = task_of(classes=2, channels=2)
pytestmark = pytest.mark.usefixtures("offline")


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    spec = PhantomSpec(sites=1, patients_per_site=4, public=2, test=0, size=24, classes=2)
    return read_manifest(write_phantoms(spec, tmp_path_factory.mktemp("two_classes")))


@pytest.fixture(scope="module")
def features(backbone, manifest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("public")
    scans = [store_case(case, TASK, folder) for case in manifest.split("public")]
    reader = Reader(load_backbone(str(backbone)), (0, 1), 5.0)
    return Features(reader, reader.whitening(scans, 64, no_progress))


@pytest.fixture
def raw_sums(backbone, manifest, features, tmp_path):
    """One patient has three scans."""
    first, *others = manifest.split("train")
    terms = TERMS | {"task": TASK, "trust": "aggregator", "features": features.spec}

    def ask(*emptied):
        patients = {"one": [first], "many": others} | dict.fromkeys(emptied, ())
        folder = tmp_path / "".join(emptied)
        hospital = Hospital(SiteData("A", patients, folder, folder, [str(backbone)]))
        return hospital.sums("probe", ProbeRequest(**terms), features.whitening)

    return ask


def test_emptying_a_patient_moves_the_message_by_at_most_one(raw_sums):
    whole = raw_sums()
    for name, other in (("one", "many"), ("many", "one")):
        moved = whole - raw_sums(name)
        assert 0.99 < moved.norm() <= 1 + 1e-5
        assert moved.view(2, -1).norm(dim=1).min() > 0.1
        # Nobody else's data has a part in a patient's vote.
        assert torch.allclose(moved, raw_sums(other), atol=1e-5)


@pytest.mark.parametrize(("value", "length"), [(1e6, 2), (torch.nan, 0), (torch.inf, 0)])
def test_any_vote_is_bounded(raw_sums, features, monkeypatch, value, length):
    monkeypatch.setattr(Features, "vote", lambda *_: torch.full((2, 64), value))
    assert raw_sums().norm() == pytest.approx(length, rel=1e-5)
