"""A site that starts afresh for each question of a recorded study. Its sums have no noise."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from medpriv import MedprivError
from medpriv.features.backbone import Backbone
from medpriv.features.tokens import Features, Reader
from medpriv.methods.cascade import finding
from medpriv.methods.cascade.costs import stage_cost
from medpriv.methods.cascade.request import CHOOSE, CORRECT, FIND, OUTLINE, SURVEY, spec_in
from medpriv.methods.cascade.site import CascadeSite
from medpriv.models.cascade.windows import MOST_WINDOWS, Finding
from medpriv.models.cost import ScanSizes, SiteSizes
from medpriv.models.settings import MOST_FLAT_WINDOW
from medpriv.rounds.halves import Drawn, cost_at_site
from medpriv.rounds.plan import Plan
from medpriv.site.data import SiteData
from medpriv.volumes.formats import read_volume
from medpriv.volumes.manifest import read_manifest
from tests.methods.cascade.support import write_scan
from tests.rounds.support import Hospital, charged

pytestmark = pytest.mark.usefixtures("offline")


class Script:
    """The recorded rounds, each with its stage's setup."""

    def __init__(self, questions):
        self.questions, self.request = questions, questions[0].request
        self.rounds = Plan(self.request).rounds
        #: The first round of each stage.
        self.starts = {own.stage.name: own for own in self.rounds if not own.step}

    def setup(self, round_):
        return self.questions[round_.number - round_.step - 1].setup

    def sent(self, round_):
        return self.questions[round_.number - 1].sent

    def ask(self, hospital, round_, setup=None, sent=None):
        setup, sent = setup or self.setup(round_), self.sent(round_) if sent is None else sent
        return hospital.sums("cascade", self.request, setup, round_.number, **sent)

    def contributions(self, data, round_, setup=None):
        """Return each patient's own, before it is clipped."""
        half, setup = CascadeSite(self.request, data), setup or self.setup(round_)
        half.check(round_.stage, setup)
        half.prepare(round_.stage, setup, data.cache)
        lot = [Drawn(name, cases, 0) for name, cases in data.patients.items()]
        return list(half.contribute(round_.stage, self.sent(round_), lot))


@pytest.fixture(scope="module")
def script(studied):
    return Script(studied.questions)


@pytest.fixture(scope="module")
def cases(studied):
    return read_manifest(studied.cohort).split("train")


@pytest.fixture
def hospital(backbone, tmp_path_factory):
    def of(**patients):
        folder = tmp_path_factory.mktemp("site")
        return Hospital(SiteData("A", patients, folder, folder / "cache", [str(backbone)]))

    return of


def with_spec(setup, change):
    change(spec := json.loads(setup["model/spec"].numpy().tobytes()))
    return setup | {"model/spec": torch.tensor(list(json.dumps(spec).encode()), dtype=torch.uint8)}


def with_floor(setup, floor):
    return with_spec(setup, lambda spec: spec["outline"].update(least_score=floor))


def test_a_patient_gives_the_same_whoever_else_is_there(script, cases, hospital):
    both = hospital(many=cases[:2], one=cases[2:3])
    alone = hospital(many=cases[:2], one=()), hospital(many=(), one=cases[2:3])
    for round_ in script.starts.values():
        parts = [script.ask(each, round_) for each in alone]
        assert torch.allclose(script.ask(both, round_), sum(parts), atol=1e-6)
        assert all(part.norm() <= 1 + 1e-5 for part in parts)
        assert all(part.any() for part in parts) or round_.stage.name == CHOOSE


def test_the_backbone_sees_a_scan_once_for_each_zoom(script, cases, hospital, monkeypatch):
    seen, tokens, site = Counter(), Backbone.tokens, hospital(one=cases[:1])
    stages = set()

    def counting(backbone, pictures, *rest):
        seen[pictures.numpy().tobytes()] += 1
        stages.add(round_.stage.name)
        return tokens(backbone, pictures, *rest)

    monkeypatch.setattr(Backbone, "tokens", counting)
    for round_ in script.rounds:
        script.ask(site, round_)
    assert set(seen.values()) == {1} and stages == {FIND, OUTLINE}
    assert not [path for path in site.data.cache.rglob("*") if path.is_file()]


ODD_SCANS = {
    "no lesion": lambda image, mask: (image, 0 * mask),
    "all lesion": lambda image, mask: (image, 0 * mask + 2),
    "all ignored": lambda image, mask: (image, 0 * mask + 9),
    "one voxel of lesion": lambda image, mask: (
        image,
        np.arange(mask.size).reshape(mask.shape) < 1,
    ),
    "one voxel of tissue": lambda image, mask: (image == image.max(), mask),
    "not a number": lambda image, mask: (np.where(mask[..., None], np.nan, image), mask),
    "one slice": lambda image, mask: (image[:, :, 4:5], mask[:, :, 4:5]),
    "one row": lambda image, mask: (image[12:13], mask[12:13]),
    "tiny": lambda image, mask: (image[10:12, 10:12, 3:5], 0 * mask[:2, :2, :2] + 1),
}


def test_odd_scans_are_answered_like_any_other(script, cases, hospital, tmp_path):
    (image, grid), (mask, _) = read_volume(cases[0].images[0]), read_volume(cases[0].mask)
    patients = {}
    for name, change in ODD_SCANS.items():
        paths = tmp_path / f"{name}.nii.gz", tmp_path / f"{name} mask.nii.gz"
        write_scan(*paths, *change(image, mask[..., 0]), grid.affine)
        patients[name] = [replace(cases[0], images=paths[:1], mask=paths[1])]
    data = hospital(**patients).data
    for stage in (SURVEY, FIND, OUTLINE, CORRECT, CHOOSE):
        round_ = script.starts[stage]
        setup = None if stage in (SURVEY, FIND) else with_floor(script.setup(round_), 0)
        given = dict(zip(patients, script.contributions(data, round_, setup), strict=True))
        for name, own in given.items():
            assert own.shape == round_.stage.shape[1:] and own.isfinite().all(), (name, stage)
        if stage == SURVEY:  # Only one of them is known to hold nothing.
            assert given["no lesion"][1] > 0 > given["all ignored"][1]
        else:
            assert not given["all ignored"].any()


def test_a_scan_with_no_finding_gives_nothing(script, cases, hospital):
    site = hospital(one=cases[:1])
    for round_ in (script.starts[stage] for stage in (OUTLINE, CORRECT, CHOOSE)):
        assert not script.ask(site, round_, with_floor(script.setup(round_), 1e9)).any()


@pytest.mark.parametrize("name", ["matrix", "outline", "finder.weight", "student.matrix"])
def test_weights_that_overflow_still_get_a_bounded_answer(script, cases, hospital, name):
    site = hospital(one=cases[:1])
    for round_ in (script.starts[stage] for stage in (CORRECT, CHOOSE)):
        setup = script.setup(round_)
        huge = {f"model/{name}": 3e38 * setup[f"model/{name}"].sign()}
        assert script.ask(site, round_, setup | huge).norm() <= 1 + 1e-5


def test_an_error_in_one_patient_is_not_told_to_the_coordinator(
    script, cases, hospital, monkeypatch, caplog
):
    round_, vote, errors = script.starts[FIND], finding.vote, [None, IndexError]
    expected = script.ask(hospital(bad=(), good=cases[1:2]), round_)

    def failing(*given):
        if error := errors.pop():
            raise error
        return vote(*given)

    monkeypatch.setattr(finding, "vote", failing)
    assert script.ask(hospital(bad=cases[:1], good=cases[1:2]), round_).equal(expected)
    assert "'bad'" in caplog.text
    caplog.clear()


@pytest.mark.parametrize("stage", [FIND, OUTLINE])
def test_a_bad_round_is_refused_even_if_every_record_is_empty(script, hospital, stage):
    site, round_ = hospital(one=()), script.starts[stage]
    for name, values in script.sent(round_).items():
        for bad in (values[..., 1:], values * torch.nan):
            with pytest.raises(MedprivError, match=name):
                script.ask(site, round_, sent=script.sent(round_) | {name: bad})
    assert not sum(charged(site.runs))


@pytest.mark.parametrize(
    "change",
    [
        lambda spec: spec["cascade"]["window"].update(shape=[4096, 4096, 32]),
        lambda spec: spec["cascade"]["window"].update(shape=[96, 96, 96], is_flat=False),
        lambda spec: spec["cascade"].update(token_width=2**17),
        lambda spec: spec["cascade"].update(is_corrected=False),
        lambda spec: spec.update(cascade=None),
        lambda spec: spec.update(features=None),
        lambda spec: spec["features"].update(slice_mm=0.01),
        lambda spec: spec["features"].update(channels=[0, 7]),
        lambda spec: spec["network"].update(kind="unet"),
        lambda spec: spec["task"].update(spacing=[0.01, 0.01, 0.01]),
        lambda spec: spec.clear(),
    ],
)
def test_a_setup_beyond_the_request_is_refused_for_free(script, cases, hospital, change):
    site, round_ = hospital(one=cases[:1]), script.starts[CORRECT]
    with pytest.raises(MedprivError):
        script.ask(site, round_, with_spec(script.setup(round_), change))
    assert not sum(charged(site.runs))


def test_a_coordinator_cannot_have_the_scans_worked_through_again(script, hospital, backbone):
    site, find, outline = hospital(one=()), script.starts[FIND], script.starts[OUTLINE]

    def refuse(round_, setup, cause):
        before = charged(site.runs)
        with pytest.raises(MedprivError, match=cause):
            script.ask(site, round_, setup)
        assert charged(site.runs) == before

    script.ask(site, find)
    spec, own = spec_in(setup := script.setup(outline))
    whitening = {name: 2 * values for name, values in own.items() if "whitening" in name}
    used = site.data.backbone(spec.features.backbone_sha256)
    named = Features(Reader(used, spec.features.channels, spec.features.slice_mm), whitening).spec
    other = with_spec(setup, lambda spec: spec.update(features=named.model_dump(mode="json")))
    refuse(outline, other | {f"model/{name}": own for name, own in whitening.items()}, "whitening")
    script.ask(site, outline)
    second = script.rounds[outline.number]
    refuse(second, setup | {"model/outline": setup["model/outline"] + 1}, "stage")
    correct = script.starts[CORRECT]
    refuse(correct, with_floor(script.setup(correct), 0.123), "finder")
    assert script.ask(site, correct) is not None


@pytest.mark.slow
def test_the_largest_windows_stay_within_what_a_site_agreed_to(
    script, cases, hospital, monkeypatch
):
    """Here the finder sees a piece on every slice, and each gets a window of its own."""
    shape = read_volume(cases[0].mask)[1].ras_shape
    pieces = [Finding(np.array([12, 12, z]), np.ones(3) / 2) for z in range(shape[2])]
    monkeypatch.setattr("medpriv.models.cascade.redrawing.findings", lambda *_: pieces)
    window = {"size_mm": [None, None, 16], "shape": [16, 16, 312], "is_flat": False}
    site, round_ = hospital(one=cases[:1]), script.starts[OUTLINE]
    setup = with_spec(script.setup(round_), lambda spec: spec["cascade"].update(window=window))
    shown, tokens = [], Backbone.tokens
    monkeypatch.setattr(Backbone, "tokens", lambda *a: shown.append(len(a[1])) or tokens(*a))
    script.ask(site, round_, setup)

    sizes = SiteSizes(1, ScanSizes(1, shape, (192, 192, 128)), site.data.backbone)
    agreed = cost_at_site(script.questions[0].method, script.request, sizes)
    assert len([count for count in shown if count > shape[2]]) >= MOST_WINDOWS
    assert sum(p.stat().st_size for p in site.data.cache.rglob("*") if p.is_file()) < agreed.disk


def test_a_site_allows_for_more_than_the_usual_window(script, hospital):
    scans = ScanSizes(10, (240, 240, 4), (240, 240, 20))
    sizes = SiteSizes(10, scans, hospital().data.backbone)
    most, usual = (
        stage_cost(script.request, script.starts[OUTLINE].stage, sizes._replace(is_usual=own))[0]
        for own in (False, True)
    )
    assert most.disk == pytest.approx(usual.disk * MOST_WINDOWS * MOST_FLAT_WINDOW[2] / 4)
