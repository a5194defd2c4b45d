import pytest
import torch

from medpriv import MedprivError
from medpriv.coordinator.links import FileLink
from medpriv.coordinator.merging import collect_votes, merge_answers
from medpriv.privacy.ledger import Ledger
from tests.site.support import answer, ask


@pytest.mark.usefixtures("repeatable_keys")
def test_the_aggregator_adds_the_ledgers_noise_once(make_site, scans, tmp_path):
    request = ask(scans, "aggregator")
    answers = [answer(make_site(name, name), request, scans) for name in ("SiteA", "SiteB")]
    ledger = Ledger.open_or_create(tmp_path / "aggregator.ledger")
    consensus = merge_answers(request, answers, ledger)
    noise = consensus.codes * 6 - sum(given.sums for given in answers)
    charged = consensus.statement.to_json()["sites"]["SiteA"]["events"][0]["noise_multiplier"]
    assert [float(noise.std()), consensus.noise * 6] == pytest.approx([charged] * 2, rel=0.03)
    assert torch.equal(merge_answers(request, answers, ledger).codes, consensus.codes)
    assert "aggregator was trusted" in consensus.statement.to_json()["limits"][0]


def test_repeated_and_foreign_answers_are_refused(make_site, scans, tmp_path):
    given = answer(make_site("site"), ask(scans), scans)
    (tmp_path / "answer").write_bytes(given.pack())
    twice = FileLink(tmp_path / "request", [tmp_path / "answer"] * 2)
    with pytest.raises(MedprivError, match="duplicate"):
        collect_votes(twice, ask(scans), b"", ["SiteB"])
    once = FileLink(tmp_path / "request", [tmp_path / "answer"])
    assert len(collect_votes(once, ask(scans), b"", ["SiteB"])) == 1
    with pytest.raises(MedprivError, match="another study's request"):
        collect_votes(once, ask(scans, per_site=2), b"", ["SiteB"])


def test_a_later_statement_still_names_the_trusted_aggregator(make_site, scans):
    site = make_site("site")
    answer(site, ask(scans, "aggregator"), scans)
    assert (
        merge_answers(ask(scans), [answer(site, ask(scans), scans)]).statement.to_json()["trust"]
        == "aggregator"
    )
