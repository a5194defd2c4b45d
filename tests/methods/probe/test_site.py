from dataclasses import replace

import pytest
import torch

from medpriv import MedprivError
from medpriv.features.backbone import load_backbone
from medpriv.features.tokens import Features, Reader
from medpriv.models.settings import NetworkSpec
from medpriv.privacy.account import LedgerBinding
from medpriv.protocol.federated import PLAN
from medpriv.protocol.probe import PROBE, ProbeRequest
from medpriv.protocol.sums import VoteAnswer
from medpriv.protocol.wire import pack, unpack
from medpriv.site.config import Policy
from medpriv.site.premises import Premises
from medpriv.site.site import Site
from medpriv.support.progress import no_progress
from medpriv.volumes.manifest import read_manifest
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from medpriv.volumes.scans import Task
from medpriv.volumes.store import store_case
from tests.helpers import independent_epsilon
from tests.site.support import TASK, training_plan

POLICY = Policy(methods=["probe", "federated"], raw_sums=True)
pytestmark = pytest.mark.usefixtures("offline")


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    spec = PhantomSpec(sites=1, patients_per_site=4, public=2, test=0, size=24, classes=2)
    return read_manifest(write_phantoms(spec, tmp_path_factory.mktemp("two_classes")))


@pytest.fixture(scope="module")
def features(backbone, manifest, tmp_path_factory):
    task, folder = task_of(2), tmp_path_factory.mktemp("public")
    scans = [store_case(case, task, folder) for case in manifest.split("public")]
    reader = Reader(load_backbone(str(backbone)), (0, 1), 5.0)
    return Features(reader, reader.whitening(scans, 64, no_progress))


@pytest.fixture
def patients(manifest):
    """One patient has three scans."""
    first, *others = manifest.split("train")
    return {"one": [first], "many": others}


@pytest.fixture
def site(backbone, patients, tmp_path):
    def make(name, **changes):
        (home := tmp_path / name).mkdir(exist_ok=True)
        ledger, allowed = LedgerBinding(home / "site.ledger"), [str(backbone)]
        own = Premises("A", patients | changes, ledger, home, home, home / "scratch")
        return replace(own, backbones=allowed)

    return make


def task_of(classes):
    return Task(channels=TASK.channels, classes=[f"class{n}" for n in range(classes)])


def answer(premises, features, trust="aggregator", classes=2):
    cost = {"epsilon": 8, "delta": 1e-5, "trust": trust}
    request = ProbeRequest(study="s", task=task_of(classes), features=features.spec, **cost)
    content = Site(POLICY, lambda _: premises).respond(pack(PROBE, request, features.whitening))
    return VoteAnswer.read(unpack(content), request)


def test_emptying_a_patient_moves_the_message_by_at_most_one(site, features, patients):
    sums = answer(site("full"), features).sums
    for name, other in (("one", "many"), ("many", "one")):
        moved = sums - answer(site(f"without {name}", **{name: []}), features).sums
        assert 0.99 < moved.norm() <= 1 + 1e-5
        assert moved.view(2, -1).norm(dim=1).min() > 0.1
        # Nobody else's data has a part in a patient's vote.
        alone = answer(site(f"only {name}", **{other: []}), features).sums
        assert torch.allclose(moved, alone, atol=1e-5)


@pytest.mark.parametrize(("value", "length"), [(1e6, 2), (torch.nan, 0), (torch.inf, 0)])
def test_any_vote_is_bounded(site, features, monkeypatch, value, length):
    monkeypatch.setattr(Features, "vote", lambda *_: torch.full((2, 64), value))
    assert answer(site("site"), features).sums.norm() == pytest.approx(length, rel=1e-5)


@pytest.mark.usefixtures("repeatable_keys")
def test_the_noise_is_the_ledgers(site, features):
    premises = site("site", many=[])
    raw = answer(site("raw", many=[]), features, classes=64).sums
    noise = answer(premises, features, "site", classes=64).sums - raw
    (run,) = premises.ledger.open().runs()
    (event,) = run.events
    assert noise.std() == pytest.approx(event.noise_multiplier, rel=0.04)
    assert abs(noise.mean()) < 0.05 * event.noise_multiplier
    charged = {key: getattr(event, key) for key in ("sampling_rate", "noise_multiplier", "count")}
    assert 7.9 < independent_epsilon([charged], 1e-5) <= 8


@pytest.mark.parametrize("trust", ["site", "aggregator"])
def test_a_repeated_request_is_free(site, features, monkeypatch, trust):
    first = answer(premises := site("site"), features, trust)
    spent = premises.ledger.open().runs()
    monkeypatch.setattr(Features, "vote", None)
    assert answer(site("site"), features, trust).pack() == first.pack()
    assert premises.ledger.open().runs() == spent and len(spent) == 1


def test_a_plan_on_a_backbone_that_is_not_allowed_is_refused_at_once(site, features):
    head = NetworkSpec(kind="head", patch=(8, 8), channels=(64, 64))
    changes = {"task": task_of(2), "network": head, "features": features.spec}
    content = pack(PLAN, training_plan().model_copy(update=changes), features.whitening)
    premises = replace(site("site"), backbones=())
    responder, message = Site(POLICY, lambda _: premises).admit(content)
    for step in (responder.quote, responder.respond):
        with pytest.raises(MedprivError, match="policy.backbones"):
            step(message)
    assert not premises.ledger.open().runs()
