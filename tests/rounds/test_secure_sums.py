from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from medpriv import MedprivError
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.randomness import Randomness
from medpriv.protocol.links import MemoryLink
from medpriv.protocol.roster import Keys
from medpriv.study import run as study_run
from medpriv.study.setups import Coordinated
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from tests.helpers import independent_epsilon, on_backbone, read_statement, train
from tests.rounds.support import (
    REQUEST,
    charged,
    configure,
    coordinate,
    resigned,
    service,
    site,
    spent,
    unsigned,
    words,
)

SITES = ["SiteA", "SiteB", "SiteC"]


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    spec = PhantomSpec(sites=3, patients_per_site=2, public=2, test=1, size=24)
    cases = write_phantoms(spec, tmp_path_factory.mktemp("three"))
    return {"data.cases": cases, "privacy.trust": "secure_sum", "federated.sampling_rate": 1}


@pytest.mark.parametrize(
    "method", ["probe", *(pytest.param(m, marks=pytest.mark.slow) for m in ("pate", "federated"))]
)
def test_a_study_resumes_and_states_whom_it_trusts(
    config, three, backbone, tmp_path, monkeypatch, streams, method
):
    more = [*words(three), *(on_backbone(backbone) if method == "probe" else ["--method", method])]
    assert train(config, tmp_path / "run", *more, "--dry-run") == 0 and not [*tmp_path.iterdir()]
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(study_run, "write_report", None)
        train(config, tmp_path / "run", *more)
    assert train(config, tmp_path / "run", *more) == 0
    statement = read_statement(tmp_path / "run")
    own, collusion = statement["sites"]["SiteA"], statement["secure_sum"]
    assert (statement["epsilon"], collusion["colluders"]) == (8, 1)
    assert 7.8 < independent_epsilon(own["events"], 1e-5) <= 8
    alone = [e | {"noise_multiplier": e["noise_multiplier"] / 2**0.5} for e in own["events"]]
    left = collusion["epsilon_if_all_others_collude"]
    assert left == pytest.approx(independent_epsilon(alone, 1e-5), rel=0.02)
    assert f"{left:g}" in (tmp_path / "run/release/report.html").read_text()


def test_without_noise_rounds_give_the_same_model_as_plain_ones(
    config, three, tmp_path, monkeypatch
):
    monkeypatch.setattr(Randomness, "normal", lambda _, shape: torch.zeros(shape).double())
    monkeypatch.setattr("medpriv.privacy.randomness.secrets.randbits", lambda bits: 1)
    more = [*words(three), "--method", "federated", "--seed", 0, "--federated.compress", False]
    more += ["--federated.optimiser", "sgd", "--federated.max_grad_norm", 3]
    weights = []
    for trust in ("site", "secure_sum"):
        monkeypatch.setenv("MEDPRIV_HOME", str(tmp_path / f"{trust} home"))
        assert train(config, tmp_path / trust, *more, "--privacy.trust", trust) == 0
        weights.append(load_file(tmp_path / trust / "release/model/weights.safetensors"))
    torch.testing.assert_close(*weights, atol=1e-6, rtol=0)


def test_by_files_the_sum_waits_for_everyone_and_names_bad_answers(apart, three, streams, capsys):
    apart(**three)
    assert coordinate() == site("SiteA") == site("SiteB") == 0
    first = Path("answers/SiteA.medpriv").read_bytes()
    left = spent("SiteA")[0].budget.epsilon_if_one_more_colludes
    assert left > 8 and f"{left:g}" in capsys.readouterr().out
    assert coordinate("--answers", "answers") == 2
    assert "SiteC" in capsys.readouterr().err
    assert site("SiteA") == site("SiteC") == 0 and len(spent("SiteA")) == 1
    assert Path("answers/SiteA.medpriv").read_bytes() == first
    bad = {
        "altered": first[:-1] + bytes([first[-1] ^ 1]),
        "forged": first.replace(b"SiteA", b"SiteB", 1),
        "unsigned": unsigned(first),
    }
    for cause, content in bad.items():
        Path("bad").write_bytes(content)
        assert coordinate("--answers", "answers", "bad") == 2 and cause in capsys.readouterr().err
    assert coordinate("--answers", "answers") == 0
    assert read_statement(Path("run"))["trust"] == "secure_sum"


def test_a_site_refuses_other_keys_and_weaker_terms(apart, three):
    apart(**three)
    assert coordinate() == 0
    roster, own, asked = service("SiteA").party.roster, service("SiteA"), REQUEST.read_bytes()
    changes = {
        "does not accept": {"keys": {"SiteB": Keys().public}},
        "not those on this site's roster": {"keys_sha256": "0" * 64},
        "no site named": {"sites": [*SITES, "SiteD"]},
        "min_sites": {"sites": SITES[:2], "keys_sha256": roster.digest(SITES[:2])},
        "policy.colluders": {"colluders": 0},
        "more than collude": {"colluders": 3},
        "distinct sites": {"sites": ["SiteA", *SITES]},
    }
    for cause, change in changes.items():
        with pytest.raises(MedprivError, match=cause):
            own.respond(resigned(asked, lambda b, c=change: b["request"]["parties"].update(c)))
    with pytest.raises(MedprivError, match="unsigned"):
        own.respond(unsigned(REQUEST.read_bytes()))
    configure("SiteA", {"colluders": None})
    with pytest.raises(MedprivError, match="policy.colluders"):
        service("SiteA").respond(asked)
    for content, cause in ((asked, "no roster"), (unsigned(asked), "needs a roster")):
        with pytest.raises(MedprivError, match=cause):
            service("SiteA", roster=None).respond(content)
    assert not Path("sites/SiteA/site.ledger").exists()


def test_a_round_is_masked_once_even_if_its_stored_answer_is_lost(apart, three, streams):
    config, requests = apart(**three, method="federated"), []

    def failing(content):
        requests.append(content)
        if len(requests) == 3:
            raise KeyboardInterrupt
        return sites["SiteC"](content)

    sites = {name: service(name).respond for name in SITES}
    with pytest.raises(KeyboardInterrupt):
        study_run.run_setup(Coordinated(config, MemoryLink(sites | {"SiteC": failing})))
    with pytest.raises(MedprivError, match="answered before"):
        sites["SiteA"](resigned(requests[-1], lambda body: body.update(round=2)))
    with Ledger(Path("sites/SiteA/site.ledger")).tables(write=True) as tables:
        tables.drop_large_answers(*tables.lists(), 0)
    release = study_run.run_setup(Coordinated(config, MemoryLink(sites)))
    assert [site.rounds for site in release.guarantee.sites.values()] == [3, 4, 4]
    assert [charged(spent(name)) for name in SITES] == [[4]] * 3


@pytest.mark.parametrize("more", [["--styles", 2], ["--method", "dpsgd"]])
def test_what_needs_a_sites_own_answer_is_refused(config, three, tmp_path, more):
    assert train(config, tmp_path / "run", *words(three), *more) == 2
