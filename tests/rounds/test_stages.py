"""A plan of several stages and sampled rounds, by files."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from medpriv.protocol.wire import unpack
from medpriv.rounds.halves import SiteHalf
from tests.helpers import independent_epsilon, read_statement, train
from tests.rounds.support import (
    REQUEST,
    STAGED,
    altered,
    charged,
    coordinate,
    finish_by_files,
    forgotten_plugins,  # noqa: F401
    kill,
    play,
    site,
    spent,
    words,
)

ANSWER = Path("answers/SiteA.medpriv")
pytestmark = [
    pytest.mark.usefixtures("forgotten_plugins"),
    pytest.mark.filterwarnings("ignore:divide by zero"),  # Opacus, for a rate of 1.
]


def counts():
    """Return how many contributions the coordinator expected in each round that it opened."""
    state = load_file("run/release/state.safetensors")
    names = ["size 0", "fit 0", "fit 1", "fit 2", "check 0"]
    return [float(state.get(f"count {name}", 0)) for name in names]


def require_the_planned_cost(*names, sums=6):
    for name in names:
        (run,) = spent(name)
        assert charged([run]) == [sums] and tuple(run.events) == run.budget.events
    events = read_statement(Path("run"))["sites"]["SiteA"]["events"]
    assert [event["sampling_rate"] for event in events] == [1, 0.5, 0.5, 1]
    assert 7.8 < independent_epsilon(events, 1e-5) <= 8


def test_a_site_prepares_once_a_stage_repeats_itself_and_refuses_a_change(apart, monkeypatch):
    opened, read = [], SiteHalf.read
    monkeypatch.setattr(SiteHalf, "read", lambda *given: opened.append(given) or read(*given))
    apart(**STAGED)
    assert coordinate() == 0
    play("SiteA", "SiteB")
    second = REQUEST.read_bytes()
    kill(site, "SiteA", charges=1)
    play("SiteA", "SiteB")
    answer, third = ANSWER.read_bytes(), REQUEST.read_bytes()
    assert "setup/unit" in unpack(second).tensors and "setup/unit" not in unpack(third).tensors
    assert coordinate() == 0 and REQUEST.read_bytes() == third
    (path := Path("again")).write_bytes(second)
    assert site("SiteA", request=path) == 0 and ANSWER.read_bytes() == answer
    for change in (
        lambda _, tensors: tensors["sent/guess"].add_(1),
        lambda body, _: body.update(setup_sha256=""),
        lambda body, _: body.update(round=6),
    ):
        path.write_bytes(altered(second, change))
        assert site("SiteA", request=path) == 2 and ANSWER.read_bytes() == answer
    assert charged(spent("SiteA")) == [2]
    shutil.move("sites/SiteA", "moved")  # What was prepared holds no path.
    Path("sites/SiteA").symlink_to("../moved")
    assert finish_by_files("SiteA", "SiteB") == 3
    # Three stages at two sites of three patients, less what the killed process prepared.
    assert len(opened) == 3 * 2 * 3 - 3
    assert counts() == [6, 3, 3, 3, 6] and not list(Path().glob("sites/*/private/cache/*"))
    require_the_planned_cost("SiteA", "SiteB")


@pytest.mark.parametrize("trust", ["site", "aggregator"])
def test_a_site_that_missed_a_round_is_used_if_it_answers_unasked(apart, trust):
    apart(**STAGED, **{"privacy.trust": trust})
    assert coordinate() == 0
    for _ in range(2):
        play("SiteA", "SiteB")
    missed = shutil.copy(REQUEST, "missed")
    play("SiteA")
    assert REQUEST.read_bytes() == Path(missed).read_bytes()
    assert coordinate("--answers", "answers", "--without", "Nobody") == 2
    play(more=["--without", "SiteB"])
    play("SiteA", "SiteB")
    assert site("SiteB", request=missed) == 0
    assert not unpack(Path("answers/SiteB.medpriv").read_bytes()).tensors
    assert finish_by_files("SiteA", "SiteB") == 1
    assert counts() == [6, 3, 1.5, 3, 6]
    assert [own["rounds"] for own in read_statement(Path("run"))["sites"].values()] == [5, 4]
    require_the_planned_cost("SiteA", "SiteB")


def test_one_folder_may_gather_every_round_and_copies(apart, capsys):
    apart(**STAGED, **{"privacy.trust": "secure_sum"})
    assert coordinate() == 0
    for number in range(1, 6):
        for name in ("SiteA", "SiteB"):
            answer = f"run/{name}-{number}.medpriv"
            assert site(name, "--output", answer, request=f"run/request-{number:03}.medpriv") == 0
            if number == 2 and name == "SiteA":
                assert coordinate("--answers", "run", "--without", "SiteB") == 2
                assert coordinate("--answers", "coordinator.yaml") == 2
        shutil.copy(answer, f"{answer} (copy)")
        Path(f"run/cut-{number}.medpriv").write_bytes(Path(answer).read_bytes()[:50])
        assert coordinate("--answers", "run") == 0
    assert counts() == [6, 3, 3, 3, 6]
    require_the_planned_cost("SiteA", "SiteB")


def test_on_one_machine_a_killed_plan_goes_on_in_its_stage(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = config, "run", *words(STAGED), "--privacy.trust", "aggregator"
    kill(train, *given, charges=8)
    assert train(*given, "--steps", 4) == 2 and train(*given) == 0
    assert counts() == [6, 3, 3, 3, 6] and read_statement(Path("run"))["epsilon"] == 8


@pytest.mark.slow
def test_45_rounds_by_files(apart):
    apart(**STAGED, steps=43, **{"privacy.trust": "secure_sum"})
    assert finish_by_files("SiteA", "SiteB") == 45
    require_the_planned_cost("SiteA", "SiteB", sums=46)
