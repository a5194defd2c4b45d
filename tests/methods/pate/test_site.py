import math
import shutil
from dataclasses import replace

import pytest
import torch

from medpriv import MedprivError
from medpriv.ensemble.voting import plan_vote
from medpriv.methods.pate.codecs.lowpass import LowPassCodec
from medpriv.site.teachers import Teacher
from tests.site.support import CODEC, answer, ask, teachers


@pytest.mark.parametrize(
    ("count", "nonnegative", "sensitivity"),
    [(6, True, 1), (6, False, 1), (5, True, math.sqrt(2)), (1, False, 2)],
)
def test_sensitivity_follows_from_the_config(count, nonnegative, sensitivity):
    plan = plan_vote(
        patients=6, teachers=count, scans=3, nonnegative=nonnegative, epsilon=8, delta=1e-5
    )
    assert plan.bound.sensitivity == sensitivity


@pytest.mark.parametrize("per_site", [None, 2])
def test_emptying_a_patient_changes_one_teacher_within_the_sensitivity(make_site, scans, per_site):
    request, full = ask(scans, "aggregator", per_site), make_site("full")
    sums = answer(full, request, scans).sums
    for patient in full.patients:
        other = replace(make_site(patient), patients=full.patients | {patient: []})
        shutil.copy(full.folder / "deal.json", other.folder)
        moved = (answer(other, request, scans).sums - sums).norm(dim=1)
        assert 0 < moved.max() <= request.plan(3).bound.sensitivity + 1e-5
        changed = [
            not b.weights.exists() or a.weights.read_bytes() != b.weights.read_bytes()
            for a, b in zip(teachers(full, request), teachers(other, request), strict=True)
        ]
        assert sum(changed) == 1


@pytest.mark.parametrize("per_site", [None, 1])
@pytest.mark.usefixtures("repeatable_keys")
def test_the_noise_in_a_sites_votes_is_the_ledgers(make_site, scans, per_site):
    site = make_site("site")
    raw = answer(site, ask(scans, "aggregator", per_site), scans).sums
    noise = answer(site, ask(scans, "site", per_site), scans).sums - raw
    (event,) = site.ledger.open().runs()[-1].events
    sensitivity = math.sqrt(2) if per_site else 1
    assert event.count == len(scans)
    assert noise.std(1).tolist() == pytest.approx(
        [event.noise_multiplier * sensitivity] * 2, rel=0.03
    )
    assert abs(torch.corrcoef(noise)[0, 1]) < 0.05


@pytest.mark.parametrize(("value", "length"), [(1e6, 3), (-5.0, 0), (math.nan, 0)])
def test_the_site_clips_whatever_the_codec_returns(make_site, scans, monkeypatch, value, length):
    size = ask(scans).code_size
    monkeypatch.setattr(LowPassCodec, "encode", lambda self, _: torch.full((size,), value))
    sums = answer(make_site("site"), ask(scans, "aggregator"), scans).sums
    assert sums.norm(dim=1).tolist() == pytest.approx([length] * 2, rel=1e-4)


@pytest.mark.parametrize("trust", ["site", "aggregator"])
def test_a_repeated_request_is_answered_from_the_ledger(make_site, scans, monkeypatch, trust):
    first = answer(make_site("site"), ask(scans, trust), scans)
    monkeypatch.setattr(Teacher, "vote", None)
    second = answer(make_site("site"), ask(scans, trust), scans)
    assert torch.equal(first.sums, second.sums)
    assert first.statement == second.statement


def test_a_teacher_is_not_reused_once_its_scans_are_refiled(make_site, scans):
    site = make_site("site")
    answer(site, ask(scans), scans)
    a, b, c = site.patients
    swapped = {a: site.patients[b], b: site.patients[a], c: site.patients[c]}
    assert sum(t.is_ready() for t in teachers(replace(site, patients=swapped), ask(scans))) == 1


def test_a_site_refuses_to_vote_in_another_code(make_site, scans):
    site, other = make_site("site"), replace(CODEC, weights={"extra": torch.ones(1)})
    with pytest.raises(MedprivError, match="different codes"):
        answer(site, ask(scans), scans, other)
    assert site.ledger.open().runs() == []
