"""Whole cascades on one machine."""

import json
import re
from itertools import groupby
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from medpriv import load_model
from medpriv.features.backbone import Backbone
from medpriv.methods.cascade.coordinator import Cascade
from medpriv.methods.cascade.request import CANDIDATES, CHOOSE, SHARES, spec_in
from medpriv.models.cascade import building
from medpriv.planning.method import forecast_of
from medpriv.rounds.halves import NoisySum
from medpriv.rounds.messages import prefixed
from medpriv.rounds.plan import Plan
from medpriv.study.config_file import load_config
from medpriv.study.sizing import stated_sizes
from tests.helpers import independent_epsilon, medpriv, read_rows, read_statement, spending, train
from tests.methods.cascade.support import EPSILON, phantoms, run_cascade, settings
from tests.rounds.support import words

ROUNDS = sum(rounds for _, rounds in SHARES.values())
pytestmark = pytest.mark.usefixtures("offline")


def labelled(run, cohort):
    """Return the release's labels of the test scans, each with the true ones."""
    model, rows = load_model(run / "release/model"), read_rows(cohort)
    return [
        (np.asarray(model.label(row["image"]).dataobj), np.asarray(nib.load(row["mask"]).dataobj))
        for row in rows
        if row["split"] == "test"
    ]


def dice(pairs):
    return np.mean([2 * (a * b > 0).sum() / ((a > 0).sum() + (b > 0).sum()) for a, b in pairs])


def test_the_stages_spend_the_shares_that_are_stated(studied):
    stated, rounds = read_statement(studied.run), Plan(studied.questions[0].request).rounds
    events = stated["sites"]["SiteA"]["events"]
    each = [event["noise_multiplier"] ** -2 for event in events for _ in range(event["count"])]
    by_stage = groupby(zip(rounds, each, strict=True), lambda pair: pair[0].stage.name)
    spent = {name: sum(own for _, own in pairs) / sum(each) for name, pairs in by_stage}
    assert stated["stages"] == pytest.approx(spent, abs=1e-3) and len(studied.questions) == ROUNDS
    assert 0.97 * EPSILON < independent_epsilon(events, 1e-5) <= EPSILON
    page = (studied.run / "release/report.html").read_text()
    assert all(f"<td>{share:.0%}" in page for share in stated["stages"].values())
    assert stated["taught"] and stated["chosen"] in page


def test_the_release_finds_lesions_of_both_classes(studied):
    pairs = labelled(studied.run, studied.cohort)
    assert dice(pairs) > 0.25 and {*np.unique([own for own, _ in pairs])} == {0, 1, 2}


def test_each_candidate_holds_only_the_parts_that_it_uses(studied, tmp_path):
    whole, parts = load_model(studied.run / "release/model"), []
    for at, model in enumerate(building.candidates(whole)):
        model.save(folder := tmp_path / str(at), read_statement(studied.run))
        weights = load_file(folder / "weights.safetensors")
        parts.append({name.partition(".")[0] for name in weights})
        assert load_model(folder).digest() == model.digest()
        assert model.head.weight.equal(whole.head.weight)
    outline = {"finder", "mean", "matrix", "outline"}
    assert parts == [{"weight", "bias"}, outline, outline | {"student", "correction"}]


@pytest.mark.parametrize(("gains", "chosen"), [((-1, 0.2), 0), ((1, -1), 1), ((-0.2, 1), 2)])
def test_clear_answers_choose_the_best_candidate(gains, chosen):
    answers = NoisySum(50 * torch.tensor([gains]), 0.01, 100)
    state = prefixed(**{CHOOSE: answers.as_state()}) | {"taught": torch.tensor(True)}
    assert Cascade(SimpleNamespace(recipe=None))._choice(state) == chosen


def test_the_forecast_is_that_of_the_run(studied, config):
    given = {key: str(value) for key, value in studied.settings.items()}
    forecast = forecast_of(stated_sizes(load_config(config, given), (24, 24, 8)))
    assert forecast.request.stages() == studied.questions[0].request.stages()
    assert 0.5 < forecast.sent() / sum(len(own.pack()) for own in studied.questions) < 2
    sent = read_statement(studied.run)["sites"]["SiteA"]["bytes_sent"]
    assert 0.5 < forecast.received() / sent < 2


def test_a_dry_run_and_a_plan_show_the_work_and_do_none(
    config, backbone, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(Backbone, "tokens", None)
    given = words(settings(backbone, **{"federated.sampling_rate": 1, "dpsgd.sampling_rate": 1}))
    assert train(config, tmp_path / "run", *given, "--dry-run") == 0
    dry = capsys.readouterr().out
    assert medpriv("plan", "--config", config, *given, "--shape", 24, 24, 8) == 0
    for text in (dry, capsys.readouterr().out):
        assert f" {ROUNDS} exchange" in text
        assert re.search(r"\d (seconds|minutes), [\d.]+ [MG]B of memory", text)
        shown = re.findall(r"(\d+) round\(s\), for (\d+)%", text)
        assert shown == [(str(rounds), f"{100 * share:.0f}") for share, rounds in SHARES.values()]
    assert not spending() and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"styles": 2, "privacy.trust": "site"}, "styles"),
        ({"model.training.augment.rotate": 5}, "augment"),
        ({"model.training.freeze": "[model.0]"}, "freeze"),
        ({"model.backbone.channels": "[t9]"}, "t9"),
        ({"painting.contrast": "{t9: [0, 1]}"}, "t9"),
        ({"data.classes": json.dumps([f"c{at}" for at in range(200)])}, "classes"),
    ],
)
def test_what_cannot_work_is_refused_for_free(config, backbone, refused, tmp_path, more, cause):
    assert cause in refused(train, config, tmp_path / "run", *words(settings(backbone, **more)))


def test_a_method_fills_in_only_the_settings_that_were_left_out(config):
    own = load_config(config, {"method": "cascade"}).record.model_defaults
    for group, key in ((name, key) for name in own for key in own[name]):
        usual, filled = (
            getattr(getattr(load_config(config, {"method": name}).model, group), key)
            for name in ("probe", "cascade")
        )
        given = load_config(config, {"method": "cascade", f"model.{group}.{key}": usual})
        assert (filled, getattr(getattr(given.model, group), key)) == (own[group][key], usual)


def test_a_control_releases_a_finder_that_no_patient_taught(config, backbone, tmp_path):
    run_cascade(config, run := tmp_path / "run", settings(backbone, control="true"))
    stated = read_statement(run)
    assert stated["control"] and not stated["taught"] and stated["chosen"] == CANDIDATES[0]
    assert not load_model(run / "release/model").spec.cascade and not spending()


@pytest.mark.slow
def test_regions_in_thin_slices_under_a_secure_sum_of_one_site(config, backbone, tmp_path):
    def thin(_, image, mask, affine):
        return image[..., 1:].repeat(3, 2), mask.repeat(3, 2), affine @ np.diag([1, 1, 1 / 3, 1])

    cohort = phantoms(tmp_path, thin, classes=2)
    own = {"data.cases": cohort, "data.regions": "{whole: [1, 2], core: [2]}"}
    own |= {"privacy.trust": "secure_sum"}
    run_cascade(config, run := tmp_path / "run", settings(backbone, **own))
    window = load_model(run / "release/model").spec.cascade.window
    assert not window.is_flat and dice(labelled(run, cohort)) > 0.25


@pytest.mark.slow
def test_several_lesions_none_and_unannotated_slices(config, backbone, tmp_path):
    def change(number, image, mask, affine):
        """Two heads, one above the other, in which lesions are blacked out or left in."""
        image, mask = (np.concatenate([own, own], 2) for own in (image, mask))
        if number in (0, 1):
            image, mask = image * (mask == 0)[..., None], 0 * mask
        elif number == 2:
            mask[..., ::2] = 9
        return image, mask, affine

    cohort = phantoms(tmp_path, change, patients_per_site=8)
    own = {"data.cases": cohort, "data.ignore": 9}
    run_cascade(config, run := tmp_path / "run", settings(backbone, **own), choice=1)
    spec, pairs = load_model(run / "release/model").spec, labelled(run, cohort)
    assert spec.cascade.window.is_flat and not (spec.largest_component or spec.cascade.is_corrected)
    assert any(all(half.any() for half in np.split(own * true, 2, 2)) for own, true in pairs)


@pytest.mark.slow
def test_public_masks_teach_a_control_under_the_users_settings(config, backbone, tmp_path):
    own = {"data.cases": phantoms(tmp_path), "control": "true"}
    own |= {"data.public_masks_are_usable": "true", "model.snap": "true"}
    own |= {"model.backbone.components": 12, "model.backbone.channels": "[channel1]"}
    own |= {"data.channels": "[channel0, channel1]", "model.outline.level": 0.45}
    questions = run_cascade(config, run := tmp_path / "run", settings(backbone, **own))
    spec = load_model(run / "release/model").spec
    assert (spec.features.components, spec.features.channels) == (12, (1,))
    assert spec.snap and spec.outline.level == 0.45
    assert spec.cascade.is_corrected and not spec_in(questions[-1].setup)[0].snap
    layers = load_model(run / "release/model").layers  # Untaught, a head weighs a few guides.
    assert all(
        head.count_nonzero() > head.numel() / 2 for head in (layers.outline, layers.correction)
    )


@pytest.mark.slow
def test_public_masks_that_are_all_empty_do_not_strand_a_study(config, backbone, tmp_path):
    cohort = phantoms(tmp_path, lambda _, image, mask, affine: (image, 0 * mask, affine))
    own = {"data.cases": cohort, "data.public_masks_are_usable": "true"}
    run_cascade(config, tmp_path / "run", settings(backbone, **own))
