import math
import time
from dataclasses import replace
from functools import partial

import pytest

from medpriv import MedprivError
from medpriv.protocol import signatures
from medpriv.protocol.roster import COORDINATOR, Keys, Party, Roster
from medpriv.protocol.signatures import (
    Expired,
    Misdirected,
    issued,
    open_answer,
    open_request,
    sign_answer,
)

KEYS = {name: Keys() for name in (COORDINATOR, "Nörth", "South")}
ROSTER = Roster({name: keys.public for name, keys in KEYS.items()})
HUB, NORTH, SOUTH = (Party(name, keys, ROSTER) for name, keys in KEYS.items())
OTHER = Roster({**ROSTER.keys, "Nörth": Keys().public})
sign_request = partial(signatures.sign_request, sites=ROSTER.sites)


def test_what_is_signed_opens():
    assert open_request(NORTH, sign_request(HUB, b"ask\n"), 1) == b"ask\n"
    assert open_answer(HUB, sign_answer(NORTH, b"sum")) == ("Nörth", b"sum")
    assert NORTH.secrets_with(ROSTER.sites)["South"] == SOUTH.secrets_with(ROSTER.sites)["Nörth"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"ask", "unsigned"),
        (sign_request(replace(HUB, keys=Keys()), b"ask"), "forged"),
        (sign_request(replace(HUB, name="Stranger"), b"ask"), "forged"),
        (sign_request(HUB, b"ask") + b"!", "altered"),
        (sign_request(SOUTH, b"ask"), "only the coordinator"),
        (sign_request(replace(HUB, roster=OTHER), b"ask"), "replayed"),
        (sign_request(HUB, b"ask", sites=["South"]), "other sites"),
        (sign_answer(HUB, b"ask"), "replayed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_name(content, cause):
    with pytest.raises(MedprivError, match=cause):
        open_request(NORTH, content, 30)


def test_an_old_request_is_a_replay(monkeypatch):
    old, later = sign_request(HUB, b"ask"), time.time() + 31 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(Expired):
        open_request(NORTH, old, 30)
    assert open_request(NORTH, old, math.inf) == b"ask"
    assert (later - issued(NORTH, old)) / (24 * 3600) == pytest.approx(31, abs=0.01)


def test_the_rosters_other_lines_may_change():
    grown = Roster({**OTHER.keys, "East": Keys().public})
    for signing, opening in ((ROSTER, grown), (grown, ROSTER)):
        request = sign_request(replace(HUB, roster=signing), b"ask")
        answer = sign_answer(replace(SOUTH, roster=signing), b"sum")
        assert open_request(replace(SOUTH, roster=opening), request, 1) == b"ask"
        assert open_answer(replace(HUB, roster=opening), answer) == ("South", b"sum")
    with pytest.raises(Misdirected):
        open_request(Party("East", Keys(), grown), sign_request(HUB, b"ask"), 1)


def test_an_answer_does_not_open_at_another_coordinator():
    elsewhere = Roster({**ROSTER.keys, COORDINATOR: (keys := Keys()).public})
    with pytest.raises(MedprivError, match="replayed"):
        open_answer(Party(COORDINATOR, keys, elsewhere), sign_answer(SOUTH, b"sum"))


def test_no_changed_byte_changes_what_opens():
    signed = sign_answer(SOUTH, b"sum")
    for at in range(len(signed)):
        changed = signed[:at] + bytes([signed[at] ^ 1]) + signed[at + 1 :]
        with pytest.raises(MedprivError):
            open_answer(HUB, changed)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "each party's line"),
        (f"South: {KEYS['South'].public}", "coordinator's line"),
        (ROSTER.text()[:-5], "damaged"),
        (f"{ROSTER.text()}West: {KEYS['South'].public}", "twice"),
        (f"{ROSTER.text()}South: {Keys().public}", "twice"),
    ],
    ids=range(5),
)
def test_a_bad_roster_is_refused(tmp_path, text, cause):
    (path := tmp_path / "roster.yaml").write_text(text)
    with pytest.raises(MedprivError, match=cause):
        Roster.load(path)


def test_a_roster_saved_on_windows_is_the_same(tmp_path):
    (path := tmp_path / "roster.yaml").write_text(ROSTER.text(), "utf-16", newline="\r\n")
    assert Roster.load(path).digest() == ROSTER.digest()
