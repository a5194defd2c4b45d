import pytest

from medpriv import MedprivError
from medpriv.methods.pate.deal import load_or_deal
from medpriv.privacy.randomness import Randomness


def test_the_deal_is_a_stored_even_partition(tmp_path):
    patients, path = list("abcdefg"), tmp_path / "deal.json"
    hands = load_or_deal(path, patients, 3, Randomness())
    assert sorted(p for hand in hands for p in hand.patients) == patients
    assert [len(hand.patients) for hand in hands] == [3, 2, 2]
    assert load_or_deal(path, patients[::-1], 3, Randomness()) == hands
    with pytest.raises(MedprivError, match="patient list"):
        load_or_deal(path, list("abcdefx"), 3, Randomness())
