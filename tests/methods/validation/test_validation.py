import json
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch

from medpriv import load_model
from medpriv.methods.validation.site import ValidationSite
from medpriv.privacy.randomness import Randomness
from medpriv.volumes.manifest import read_manifest
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from medpriv.volumes.scans import read_image
from tests.helpers import medpriv, on_backbone, read_rows, read_statement, train, write_rows


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    spec = PhantomSpec(sites=2, patients_per_site=2, public=2, test=0, size=24, validation=4)
    return write_phantoms(spec, tmp_path_factory.mktemp("validation"))


def validation_of(run):
    return json.loads((run / "release/validation.json").read_text())


def true_dice(folder, cases):
    model, scores = load_model(folder), []
    for case in read_manifest(cases).split("validation"):
        values, grid = read_image(case.images)
        drawn, true = (
            model.segment(values, grid) > 0,
            model.spec.task.read_mask(case.mask, grid) > 0,
        )
        scores.append(2 * (drawn & true).sum() / (drawn.sum() + true.sum()))
    return fmean(scores)


@pytest.mark.parametrize(
    ("method", "trust"),
    [
        ("pate", "aggregator"),
        pytest.param("dpsgd", "site", marks=pytest.mark.slow),
        pytest.param("federated", "secure_sum", marks=pytest.mark.slow),
        ("nonprivate", "site"),
    ],
)
def test_a_study_ends_with_a_validation_on_its_own_budget(config, cases, tmp_path, method, trust):
    more = ["--method", method, "--privacy.trust", trust, "--privacy.lifetime_epsilon", 8]
    assert train(config, tmp_path / "run", "--data.cases", cases, *more) == 0
    found, statement = validation_of(tmp_path / "run"), read_statement(tmp_path / "run")
    assert found["patients"] == 4 and found["interval"][0] <= found["dice"] <= found["interval"][1]
    (event,) = statement["validation"]["SiteA"]["events"]
    sites = 1 if trust == "aggregator" else 2
    assert found["noise_sd"] == pytest.approx(0.5 * event["noise_multiplier"] * sites**0.5 / 4)
    assert statement["epsilon"] == (None if method == "nonprivate" else 8)
    assert sum(site["patients"] for site in statement["sites"].values()) == 4
    assert (
        "{:.3f} to {:.3f}".format(*found["interval"])
        in (tmp_path / "run/release/report.html").read_text()
    )


def test_without_noise_candidates_get_their_true_scores(
    config, cases, backbone, tmp_path, monkeypatch
):
    monkeypatch.setattr(Randomness, "normal", lambda _, shape: torch.zeros(shape).double())
    monkeypatch.setattr("medpriv.support.devices.has_quick_bfloat16", lambda: False)  # It rounds.
    kinds = {"head": on_backbone(backbone), "mean": ["--method", "dpsgd", "--dpsgd.per_site"]}
    kinds["mean"] += ["--dpsgd.schedule", "constant", "--dpsgd.sampling_rate", 1]
    for name, more in kinds.items():
        assert train(config, tmp_path / name, *more, "--privacy.epsilon", 500) == 0
    models = [tmp_path / name / "release/model" for name in kinds]
    monkeypatch.setenv("MEDPRIV_HOME", str(tmp_path / "other"))  # These are other phantoms.
    places = ["--config", config, "--data.cases", cases, "--output", tmp_path / "scores"]
    assert medpriv("validate", *places, "--model", *models) == 0
    found = validation_of(tmp_path / "scores")["models"]
    assert [score["model"] for score in found] == ["1. head", "2. mean"] and found[0]["dice"] > 0
    assert [s["dice"] for s in found] == pytest.approx(
        [true_dice(m, cases) for m in models], abs=1e-5
    )


@pytest.mark.slow
def test_training_on_validation_patients_adds_to_what_they_have_spent(
    config, cases, finished, tmp_path, capsys
):
    standing = ["--privacy.ledgers", tmp_path / "ledgers", "--privacy.lifetime_epsilon", 12]
    rows = read_rows(cases)
    only = write_rows(tmp_path / "only.csv", [row for row in rows if row["split"] != "train"])
    later = [
        "validate",
        "--config",
        config,
        "--data.cases",
        only,
        *standing,
        "--model",
        finished / "release/model",
    ]
    assert medpriv(*later, "--output", tmp_path / "scores") == 0
    assert medpriv(*later, "--output", tmp_path / "again") == 2
    assert train(config, tmp_path / "both", "--data.cases", cases, *standing) == 2
    moved = [row | {"split": row["split"].replace("validation", "train")} for row in rows]
    moved = ["--data.cases", write_rows(tmp_path / "moved.csv", moved), *standing]
    assert train(config, tmp_path / "over", *moved) == 2
    assert capsys.readouterr().err.count("lifetime cap") == 3
    assert train(config, tmp_path / "within", *moved, "--privacy.epsilon", 4) == 0
    assert read_statement(tmp_path / "within")["epsilon"] == 12


def test_validation_patients_are_never_trained_on_or_given_to_a_coordinator(
    config, cases, apart, capsys
):
    coordinator = apart(**{"data.cases": cases})
    assert {case.split for case in read_manifest(coordinator.data.cases).cases} == {"public"}
    only = write_rows(
        Path("only.csv"), [row for row in read_rows(cases) if row["split"] != "train"]
    )
    assert medpriv("coordinate", "--config", "coordinator.yaml", "--data.cases", only) == 2
    assert "only public and test rows" in capsys.readouterr().err
    assert train(config, "control", "--data.cases", cases, "--control") == 0
    assert "validation" not in read_statement(Path("control"))


@pytest.mark.slow
@pytest.mark.usefixtures("repeatable_keys")
def test_the_interval_holds_the_true_mean_95_times_in_100(config, finished, tmp_path, monkeypatch):
    """Each copy of the model gets noise of its own."""
    spec = PhantomSpec(sites=1, patients_per_site=1, public=0, test=0, size=16, validation=20)
    rows = read_rows(write_phantoms(spec, tmp_path / "cohort"))
    cases = write_rows(tmp_path / "cases.csv", [row for row in rows if row["split"] != "train"])
    truth = torch.rand(20, 2, generator=torch.manual_seed(0)) * 0.5 + 0.4
    dice = dict(zip(read_manifest(cases).sites("validation")["SiteA"], truth.tolist(), strict=True))
    monkeypatch.setattr(ValidationSite, "scores", lambda _, __, own: dice[own[0].patient][:1])
    given = [
        "--config",
        config,
        "--data.cases",
        cases,
        "--model",
        *[finished / "release/model"] * 8,
    ]
    scores = []
    for draw in range(25):
        monkeypatch.setenv("MEDPRIV_HOME", str(tmp_path / f"home {draw}"))
        assert medpriv("validate", *given, "--output", tmp_path / str(draw)) == 0
        scores += validation_of(tmp_path / str(draw))["models"]
    held = [low <= truth[:, 0].mean() <= high for low, high in (s["interval"] for s in scores)]
    assert 0.91 <= fmean(held) <= 0.985
    assert stdev(s["dice"] for s in scores) == pytest.approx(scores[0]["noise_sd"], rel=0.15)


def test_a_resumed_run_does_not_pay_for_a_second_validation(
    config, cases, tmp_path, monkeypatch, capsys
):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("medpriv.study.run.write_report", None)
        train(config, tmp_path, "--data.cases", cases)
    assert train(config, tmp_path, "--data.cases", cases, "--model.largest_component") == 2
    assert "validation.asked" in capsys.readouterr().err
    assert train(config, tmp_path, "--data.cases", cases) == 0
    assert read_statement(tmp_path)["epsilon"] == 8
