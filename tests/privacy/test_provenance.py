"""Knowing weights by their content."""

import pytest
import torch

from medpriv import MedprivError
from medpriv.privacy.provenance import Inherited, Provenance, weight_marks
from medpriv.privacy.register import standing_register
from tests.privacy.support import expose, site

MADE = Provenance(private=True, epsilon=8, delta=1e-5, study="maker")


def layers(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in ((4, 3), (200, 100), (2,))]


COPIES = {
    "as they are": lambda own: own,
    "one layer": lambda own: own[2:],
    "reshaped": lambda own: [own[1].reshape(100, 200)],
    "float64": lambda own: [own[0].double()],
    "float16": lambda own: [own[0].half()],
    "bfloat16": lambda own: [own[0].bfloat16()],
    "float16 and back": lambda own: [own[1].half().float()],
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_copies_are_recognised_and_other_weights_are_not(copy):
    (register := standing_register()).note_product(weight_marks(layers(0)), MADE)
    assert register.recognise(weight_marks(copy(layers(0)))) == [MADE]
    assert register.recognise(weight_marks(copy(layers(1)))) == []


def test_what_any_network_may_hold_is_not_marked():
    lazy, meta = torch.nn.UninitializedParameter(), torch.empty(9, device="meta")
    assert not weight_marks([torch.ones(99), torch.rand(1), torch.arange(99), "text", lazy, meta])
    almost_ones = [1 + 1e-3 * each[1] for each in (layers(0), layers(1))]
    assert weight_marks([almost_ones[0][0, :9]]).isdisjoint(weight_marks([almost_ones[1][0, :9]]))


def test_a_study_that_another_includes_is_paid_for_once():
    later = Provenance(private=True, epsilon=9, delta=2e-5, study="later", includes=["maker"])
    other = Provenance(private=True, epsilon=1, delta=1e-5, study="other")
    for seed, made in enumerate((MADE, later, other)):
        standing_register().note_product(weight_marks(layers(seed)), made)
    found = standing_register().recognise(weight_marks(layers(0) + layers(1) + layers(2)))
    cost = Inherited.of(each.origin("model", "weights", "0" * 64) for each in found)
    assert (cost.epsilon, cost.delta, cost.studies) == (10, pytest.approx(3e-5), ("later", "other"))


def test_a_files_own_note_is_read_or_refused():
    assert Provenance.in_metadata(MADE.metadata(), "file") == [MADE]
    assert Provenance.in_metadata({"format": "pt"}, "file") == []
    for text in ("{", "3", '{"private": true}'):
        with pytest.raises(MedprivError, match="file"):
            Provenance.in_metadata({"medpriv.privacy": text}, "file")


def test_weights_made_without_noise_never_start_a_run_on_their_own_patients(tmp_path):
    expose(tmp_path / "study.exposed.ledger", "plain", ["A"])
    own, other = (site(tmp_path / "a.ledger", [name]) for name in "AB")
    other.require_unexposed("weights", ["plain"], are_public=True)
    for binding, are_public in ((own, True), (other, False)):
        with pytest.raises(MedprivError, match="NOT PRIVATE"):
            binding.require_unexposed("weights", ["plain"], are_public)
