"""What a release stored must open in every later one. The fixtures are never rewritten."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from medpriv import LabelClustering, MedprivError
from medpriv.coordinator.links import MemoryLink
from medpriv.coordinator.merging import merge_answers
from medpriv.coordinator.validation import noisy_scores
from medpriv.methods.pate.codecs.catalogue import load_codec
from medpriv.models.model import load_model
from medpriv.models.networks.head import directions_of
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.mechanism import decode_answer
from medpriv.protocol.federated import Update
from medpriv.protocol.pate import VOTE, VoteRequest
from medpriv.protocol.probe import PROBE, ProbeRequest
from medpriv.protocol.roster import COORDINATOR, Party
from medpriv.protocol.signatures import open_answer, open_request
from medpriv.protocol.sums import VoteAnswer
from medpriv.protocol.validation import VALIDATION, ValidationRequest
from medpriv.protocol.wire import unpack
from medpriv.site.teachers import Teacher
from medpriv.study.config_file import load_config
from medpriv.study.run import run_setup
from medpriv.study.setups import Coordinated
from medpriv.support.files import read_json
from medpriv.volumes.formats import read_volume
from tests.clustering.support import dice, masks
from tests.dpsgd.support import Module, loader, privacy, releases, trainer
from tests.helpers import ROOT, files_below, masks_below, medpriv, read_statement, train

FORMAT2 = ROOT / "tests/fixtures/format2"
FORMAT3 = ROOT / "tests/fixtures/format3"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format1", tmp_path / "stored"))


def test_an_unfinished_run_resumes_with_its_votes_teachers_and_student(monkeypatch):
    monkeypatch.setattr(Teacher, "train", None)
    assert train("unfinished/private/config.yaml", "unfinished") == 0
    assert read_statement(Path("unfinished")).items() >= read_statement(Path()).items()
    for name in files_below(Path("release/labels")):
        labels = (read_volume(Path(run, "release/labels", name))[0] for run in (".", "unfinished"))
        assert np.array_equal(*labels)
    image = torch.ones(2, 16, 16, 2)
    models = (load_model(Path(run, "release/model")) for run in (".", "unfinished"))
    assert torch.equal(*(model.probabilities(image) for model in models))
    more = ["--input", "cohort/images/public", "--output", "more", "--epsilon", 1]
    assert medpriv("vote", "--run", "unfinished", *more) == 0


@pytest.mark.parametrize("model", ["release/model", "ensemble"])
def test_models_label(model):
    assert medpriv("label", "--model", model, "--input", "cohort/images", "--output", "out") == 0
    assert masks_below(Path("out")) == files_below(Path("cohort/images"))


def test_the_codec_keeps_its_hash():
    codec = load_codec(Path("release/codec.safetensors"))
    assert codec.sha256() == read_statement(Path())["codec"]["sha256"]
    assert codec.encode(torch.ones(1, 8, 8, 4)).norm() == pytest.approx(1)


def test_the_callbacks_checkpoint_resumes_its_run():
    (run,) = Ledger(Path("callback.ledger")).runs()
    assert (run.budget.epsilon, len(run.events)) == (8, 3)
    trainer(callback := privacy(schedule="pur")).fit(Module(), loader(), ckpt_path="callback.ckpt")
    assert (callback.statement()["epsilon"], releases(callback)) == (8, 6)


def test_a_newer_format_is_refused_with_the_remedy():
    path = Path("release/model/model.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(MedprivError, match="Upgrade medpriv"):
        load_model(path.parent)


def test_the_clustering_model_labels_new_masks():
    truth, reports = masks(5)
    model = LabelClustering.load("clustering.json")
    drawn = model.predict(reports)[:, model.preferences_[:2].argmax(1)] > 0.5
    assert model.client_names[0] == "R0" and dice(drawn, truth) > 0.95


def test_a_folder_of_masks_is_recognised_as_its_models(capsys):
    assert (
        medpriv(
            "label", "--model", "ensemble", "--input", "cohort/images/public", "--output", "masks"
        )
        == 0
    )
    assert "Kept 1" in capsys.readouterr().out


def test_a_pure_ledger_opens():
    (run,) = Ledger(Path("pure.ledger")).runs()
    assert (run.budget.epsilon, [event.kind for event in run.events]) == (
        1,
        ["weighted_l2_laplace"] * 2,
    )


def test_a_site_repeats_its_answer_and_the_coordinator_merges_it(monkeypatch):
    monkeypatch.setattr(Teacher, "vote", None)
    assert medpriv("site", "vote/request.medpriv", "--config", "site/site.yaml") == 0
    paths = ("vote/sitea.medpriv", "answer.medpriv")
    assert torch.equal(*(unpack(Path(path).read_bytes()).tensors["sums"] for path in paths))
    assert medpriv("coordinate", "--config", "vote.yaml", "--answers", "answer.medpriv") == 0


def test_rounds_go_on_from_their_checkpoint_and_stored_updates_open():
    summary = run_setup(Coordinated(load_config(Path("rounds.yaml")), MemoryLink({})))
    assert (summary.statement["epsilon"], summary.statement["sites"]["SiteA"]["rounds"]) == (16, 2)
    size = sum(p.numel() for p in load_model(Path("rounds/release/model")).network.parameters())
    updates = sorted(Path("site").rglob("updates/*"))
    assert [Update.read(unpack(p.read_bytes()), p.stem, size).site for p in updates] == [
        "SiteA"
    ] * 2


def test_a_ledger_with_checksums_keeps_its_runs_answer_and_patients():
    ledger = Ledger(Path(shutil.copy(FORMAT2 / "site.ledger", "new.ledger")))
    vote, rounds = ledger.entries(frozenset({"phantom0000", "nobody"}))
    assert (ledger.cap.epsilon, vote.run.budget.epsilon, rounds.run.budget.epsilon) == (16, 8, 8)
    assert vote.patients == rounds.patients == {"phantom0000"}
    assert sum(event.count for event in rounds.run.events) == 2
    assert b"sums" in ledger.account(vote.run.id, vote.run.budget, "").stored_answer()


def probe_message(name):
    return unpack((FORMAT2 / f"probe/{name}.medpriv").read_bytes())


@pytest.mark.usefixtures("offline")
def test_a_head_labels_and_points_along_its_probes_answer():
    request = probe_message("request").read(PROBE, ProbeRequest)
    sums = VoteAnswer.read(probe_message("answer"), request).sums
    model = load_model(folder := FORMAT2 / "probe/model")
    assert model.features.spec == request.features and model.spec.snap
    assert torch.allclose(
        directions_of(model.network, model.spec.task), sums / sums.norm(), atol=1e-5
    )
    assert medpriv("label", "--model", folder, "--input", "cohort/images", "--output", "out") == 0
    assert masks_below(Path("out")) == files_below(Path("cohort/images"))


def test_a_site_answers_a_stored_probe_request():
    site = yaml.safe_load(Path("site/site.yaml").read_text()) | {"ledger": "probe.ledger"}
    policy = {"methods": ["probe"], "backbones": [str(FORMAT2 / "probe/model/backbone")]}
    Path("site/new.yaml").write_text(yaml.safe_dump(site | {"folder": "new", "policy": policy}))
    shutil.move("site/site.ledger", "spent.old")
    places = ["--config", "site/new.yaml", "--output", "new.medpriv"]
    assert medpriv("site", FORMAT2 / "probe/request.medpriv", *places) == 0
    answer = unpack(Path("new.medpriv").read_bytes())
    assert answer.body["request"] == probe_message("answer").body["request"]


def test_a_unet_that_snaps_opens():
    plain = load_model(folder := Path("release/model"))
    shutil.copy(FORMAT2 / "snapping/model.json", folder)
    assert load_model(folder).spec == plain.spec.model_copy(update={"snap": True}) != plain.spec
    assert medpriv("label", "--model", folder, "--input", "cohort/images", "--output", "out") == 0


def test_stored_keys_open_a_signed_secure_sum_and_repeat_its_answer(monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT2 / "secure", "secure"))
    hub = Party.load(COORDINATOR, Path("coordinator.keys"), Path("roster.yaml"))
    asked = open_request(replace(hub, name="SiteA"), Path("request.medpriv").read_bytes(), math.inf)
    request, answers = unpack(asked).read(VALIDATION, ValidationRequest), []
    for name in ("SiteA", "SiteB"):
        signer, content = open_answer(hub, Path(f"{name}.medpriv").read_bytes(), asked)
        answers.append(VoteAnswer.read(unpack(content), request))
        assert signer == name and answers[-1].statement.trust == "secure_sum"
    (score,) = noisy_scores(request, merge_answers(request, answers), {"": ""})
    assert score.dice == pytest.approx(read_json(Path("validation.json"), version=1)["dice"])
    (run,) = (ledger := Ledger(Path("SiteA.ledger"))).runs()
    stored = decode_answer(ledger.account(run.id, run.budget, run.purpose).stored_answer())
    assert run.budget.colluders == 0 and torch.equal(stored, answers[0].sums)


def test_a_clustering_model_keeps_its_label_numbers():
    assert LabelClustering.load(FORMAT2 / "clustering.json").label_numbers == [0, 53]


def test_a_site_answers_a_request_with_compact_scans():
    content = (FORMAT3 / "request.medpriv").read_bytes()
    requests = [unpack(content), unpack(Path("vote/request.medpriv").read_bytes())]
    (compact,), (exact,) = (m.read(VOTE, VoteRequest).images_in(m) for m in requests)
    assert content.startswith(b"medpriv message 3") and (compact - exact).abs().max() < 0.02
    site = yaml.safe_load(Path("site/site.yaml").read_text()) | {"ledger": "new.ledger"}
    Path("site/new.yaml").write_text(yaml.safe_dump(site | {"folder": "new"}))
    shutil.move("site/site.ledger", "spent.old")
    places = ["--config", "site/new.yaml", "--output", "new.medpriv"]
    assert medpriv("site", FORMAT3 / "request.medpriv", *places) == 0


def test_a_segresnet_with_regions_labels():
    spec = load_model(folder := FORMAT3 / "nested").spec
    assert (spec.network.kind, spec.task.regions, spec.task.ignore) == (
        "segresnet",
        ((1, 2), (2,)),
        9,
    )
    assert medpriv("label", "--model", folder, "--input", "cohort/images", "--output", "out") == 0
