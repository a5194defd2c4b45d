"""A cascade that is killed, or that loses rounds, still ends at its planned cost."""

import pytest

from medpriv import load_model
from medpriv.features.backbone import Backbone
from medpriv.methods.cascade.coordinator import Cascade
from medpriv.methods.cascade.request import CORRECT, FIND, OUTLINE, SHARES
from medpriv.rounds.loop import Loop
from tests.fixtures.write_released import seeded_noise
from tests.helpers import read_statement, spending, stop, train
from tests.methods.cascade.support import phantoms, recording, settings
from tests.rounds.support import charged, kill, words

STAGES = [name for name, (_, rounds) in SHARES.items() for _ in range(rounds)]
pytestmark = pytest.mark.usefixtures("offline")


@pytest.mark.slow
def test_a_killed_study_asks_the_same_again_and_pays_once(
    config, backbone, tmp_path, repeatable_keys
):
    own = {"data.cases": phantoms(tmp_path), "privacy.trust": "site"}
    given, paid = [config, tmp_path / "run", *words(settings(backbone, **own))], 0
    for last in (1, STAGES.index(FIND) + 2, STAGES.index(OUTLINE) + 2, STAGES.index(CORRECT) + 1):
        kill(train, *given, charges=last - paid)
        assert charged(spending()["sitea"]) == [last]
        paid = last
    with recording() as questions:  # A site refuses a paid round that asks anything else.
        assert train(*given) == 0
    assert min(questions) == paid and charged(spending()["sitea"]) == [len(STAGES)]
    assert read_statement(tmp_path / "run")["taught"]


def test_a_study_begun_under_the_backbones_earlier_hash_goes_on(
    config, backbone, tmp_path, monkeypatch
):
    given = config, tmp_path / "run", *words(settings(backbone))
    monkeypatch.setattr(Cascade, "update", stop)
    with monkeypatch.context() as patch:
        patch.setattr(Backbone, "sha256", property(lambda own: own.earlier_sha256))
        patch.setattr("medpriv.study.preview.BACKBONE_PIN", "the starting weights")  # No such pin.
        assert train(*given) == 130
    spent = spending()
    assert train(*given) == 130 and spending() == spent


@pytest.mark.parametrize("change", [{"seed": 2}, {"painting": "{}"}, {"model.snap": "false"}])
def test_settings_that_would_change_the_questions_are_pinned(
    config, backbone, tmp_path, refused, monkeypatch, change
):
    with monkeypatch.context() as patch:
        patch.setattr(Cascade, "update", stop)
        assert train(config, tmp_path / "run", *words(settings(backbone))) == 130
    refused(train, config, tmp_path / "run", *words(settings(backbone, **change)))


@pytest.mark.parametrize(
    "is_lost",
    [
        pytest.param(lambda round_: True, id="all"),
        pytest.param(lambda round_: not round_.step, id="first", marks=pytest.mark.slow),
    ],
)
def test_rounds_that_cannot_be_opened_are_passed_over(
    config, backbone, tmp_path, monkeypatch, is_lost
):
    opened, updated, update = Loop._open, [], Cascade.update

    def opening(loop, round_, sums):
        return None if is_lost(round_) else opened(loop, round_, sums)

    monkeypatch.setattr(Loop, "_open", opening)
    monkeypatch.setattr(Cascade, "update", lambda *a: updated.append(a[1]) or update(*a))
    own = {"data.cases": phantoms(tmp_path), "privacy.trust": "site"}
    run = tmp_path / "run"
    with seeded_noise():
        assert train(config, run, *words(settings(backbone, **own))) == 0
    model = load_model(run / "release/model")
    assert read_statement(run)["taught"] == bool(model.spec.cascade) == bool(updated)
    assert charged(spending()["sitea"]) == [len(STAGES)]
