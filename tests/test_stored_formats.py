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
from safetensors.torch import load

from medpriv import LabelClustering, MedprivError
from medpriv.methods.pate import labels
from medpriv.methods.pate.codecs.catalogue import load_codec
from medpriv.methods.pate.evidence import Verdict
from medpriv.methods.pate.teachers import Teacher
from medpriv.models.loading import load_model
from medpriv.models.networks.head import directions_of
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.secure_sum import open_sum
from medpriv.protocol.links import MemoryLink
from medpriv.protocol.roster import COORDINATOR, Party
from medpriv.protocol.signatures import open_answer, open_request
from medpriv.protocol.wire import unpack
from medpriv.rounds.messages import Answer, Question
from medpriv.study.config_file import load_config
from medpriv.study.run import run_setup
from medpriv.study.setups import Coordinated
from medpriv.support.files import read_json
from medpriv.volumes.formats import read_volume
from tests.clustering.support import dice, masks
from tests.dpsgd.support import Module, loader, privacy, releases, trainer
from tests.fixtures import write_cascade
from tests.fixtures import write_released as released
from tests.fixtures.write_released import FIXTURES, sums_in
from tests.helpers import files_below, medpriv, read_statement, train
from tests.rounds.support import charged, coordinate, finish_by_files, site, spent

FORMAT2 = Path("format2")
#: What each release made of the fixtures.
ANSWERS = {n: json.loads((FIXTURES / f"release{n}/answers.json").read_text()) for n in (1, 2)}


def answered(part):
    return [
        pytest.param(*each, id=f"{n} {each[0]}")
        for n in ANSWERS
        for each in ANSWERS[n][part].items()
    ]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(released.lay_out(tmp_path / "stored"))


def halfway(name):
    shutil.copytree(FIXTURES / name, ".", dirs_exist_ok=True)
    shutil.copytree("kept", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("ledgers"))


def allow_unsigned():
    with Path("site/site.yaml").open("a") as config:
        config.write("policy: {unsigned: true}")


def exchange(request, answer):
    question = Question.read(unpack(request))
    return question, *Answer.read(unpack(answer), question, question.request.stages()[0])


def assert_same_voxels(*texts):
    drawn, expected = (np.array([list(mask) for mask in masks]) for masks in texts)
    # Another processor may round a voxel at an edge the other way.
    assert (drawn != expected).sum() <= 2 and 50 < (expected != "0").sum() < 0.95 * expected.size


@pytest.mark.parametrize(("model", "expected"), answered("masks"))
def test_a_model_draws_the_voxels_that_it_drew(model, expected, offline):
    assert_same_voxels(released.drawn_by(model), expected)


def test_a_cascade_draws_the_voxels_that_it_drew(offline):
    expected = json.loads((FIXTURES / "cascade/masks.json").read_text())
    assert_same_voxels(write_cascade.drawn_by(FIXTURES / "cascade"), expected)


@pytest.mark.parametrize(("ledger", "expected"), answered("ledgers"))
def test_a_ledger_holds_the_figures_that_it_held(ledger, expected):
    assert released.figures_of(ledger) == expected


@pytest.mark.parametrize(("case", "expected"), answered("noisy"))
def test_the_same_noise_gives_what_it_gave(case, expected):
    # A probe's backbone runs in bfloat16 on some processors, and its round-off varies.
    close = 3e-3 if "probe" in case else 2e-4
    with released.seeded_noise():
        assert released.NOISY[case]() == pytest.approx(expected, abs=close)


@pytest.mark.parametrize("release", ANSWERS)
def test_the_stock_configs_of_an_unfinished_run_keep_their_digests(release):
    for name, old in ANSWERS[release]["configs"].items():
        Path("old.yaml").write_text(yaml.safe_dump(old["file"], sort_keys=False))
        config = load_config(Path("old.yaml"), {"output": "unfinished"})
        assert released.digests_in(config) == old["digests"], name


@pytest.mark.parametrize(
    ("name", "sums", "epsilon"),
    [
        ("release1/standing", [3], 8),
        ("release1/spent", [1], 8),
        ("release2/head", [3, 3], 8),
        ("release2/started", [0, 3], 16),
        ("release2/dpsgd", [2], 8),
    ],
)
def test_a_killed_run_goes_on_and_counts_in_the_next(name, sums, epsilon):
    halfway(name)
    ledgers = sorted([*Path("run").rglob("*.ledger"), *Path("kept").rglob("*.ledger")])
    before = [run for path in ledgers for run in Ledger(path).runs()]
    assert train("study.yaml", "run") == 0
    after = [run for path in ledgers for run in Ledger(path).runs()]
    assert [run.id for run in after] == [run.id for run in before] and charged(after) == sums
    assert read_statement(Path("run"))["epsilon"] == epsilon
    later = ["--method", "federated", "--federated.sampling_rate", 1, "--privacy.epsilon", 1]
    assert train(FIXTURES / "format1/study.yaml", "next", *later) == 0
    assert read_statement(Path("next"))["epsilon"] == epsilon + 1


def test_a_secure_sum_opens_with_one_answer_from_each_release():
    halfway("release2/probe")
    sent = sums_in("answers/SiteA.medpriv")
    assert coordinate() == site("SiteA", "--output", "again") == site("SiteB") == 0
    assert torch.equal(sums_in("again"), sent) and charged(spent("SiteA")) == [1]
    total = open_sum([sent, sums_in("answers/SiteB.medpriv")])
    assert total.abs().max() < 10 < open_sum([sent]).abs().min()
    assert coordinate("--answers", "answers") == 0 and read_statement(Path("run"))["epsilon"] == 8


def test_a_plan_by_files_goes_on_from_its_second_round():
    halfway("format4/rounds")
    asked = Question.read(unpack(Path("run/request.medpriv").read_bytes()))
    assert site("SiteA") == coordinate("--answers", "answers") == 0 and asked.round == 2
    assert finish_by_files("SiteA") == 1 and charged(spent("SiteA")) == [3]
    assert spent("SiteA")[0].id == asked.request.digest()
    assert read_statement(Path("run"))["sites"]["SiteA"]["rounds"] == 3


def test_only_a_new_run_takes_the_network_of_its_start():
    Path("start.yaml").write_text("model: {weights: release/model}")
    new, old = (load_config(Path("start.yaml"), {"output": run}) for run in ("new", "unfinished"))
    assert (new.model.network.patch, new.model.keep_better) == ((16, 16), True)
    assert (old.model.network.patch, old.model.keep_better) == ((96, 96), False)


def test_an_unfinished_run_resumes_with_its_votes_teachers_and_student(monkeypatch):
    """That release believed any vote. This one is all noise."""
    every = torch.ones(1, 1, dtype=torch.bool)
    monkeypatch.setattr(labels, "weigh", lambda *_, **__: Verdict(every, ~every, True))
    monkeypatch.setattr(Teacher, "train", None)
    assert train("unfinished/private/config.yaml", "unfinished") == 0
    now, then = read_statement(Path("unfinished")), read_statement(Path())
    then["sites"]["SiteA"]["bytes_sent"] = now["sites"]["SiteA"]["bytes_sent"]
    assert now.items() >= (then | {"limits": now["limits"]}).items()
    for name in files_below(Path("release/labels")):
        drawn = (read_volume(Path(run, "release/labels", name))[0] for run in (".", "unfinished"))
        assert np.array_equal(*drawn)
    image = torch.ones(2, 16, 16, 2)
    models = (load_model(Path(run, "release/model")) for run in (".", "unfinished"))
    assert torch.equal(*(model.probabilities(image) for model in models))
    more = ["--input", "cohort/images/public", "--output", "more", "--epsilon", 1]
    assert medpriv("vote", "--run", "unfinished", *more) == 0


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


def test_a_site_repeats_its_answer_and_the_coordinator_merges_it(monkeypatch):
    monkeypatch.setattr(Teacher, "vote", None)
    allow_unsigned()
    assert medpriv("site", "vote/request.medpriv", "--config", "site/site.yaml") == 0
    assert torch.equal(sums_in("vote/sitea.medpriv"), sums_in("answer.medpriv"))
    assert released.figures_of("site/site.ledger") == ANSWERS[1]["ledgers"]["site/site.ledger"]
    assert medpriv("coordinate", "--config", "vote.yaml", "--answers", "answer.medpriv") == 0


def test_rounds_end_from_their_checkpoint():
    (checkpoint,) = Path("rounds/private/checkpoints").iterdir()
    weights = unpack(checkpoint.read_bytes()).tensors["state"][0]
    release = run_setup(Coordinated(load_config(Path("rounds.yaml")), MemoryLink({})))
    assert (release.statement["epsilon"], release.statement["sites"]["SiteA"]["rounds"]) == (16, 2)
    network = load_model(release.folder / "model").network
    assert torch.equal(torch.nn.utils.parameters_to_vector(network.parameters()), weights)


def test_a_site_that_kept_its_rounds_as_files_notices_an_older_ledger():
    halfway("release1/standing")
    (update,) = Path("run").rglob("updates/*")
    for name in "ab":
        shutil.copy(update, update.with_stem(name))
    assert train("study.yaml", "run") == 2


def test_a_ledger_with_checksums_keeps_its_answer_and_patients():
    vote, _ = (ledger := Ledger(FORMAT2 / "site.ledger")).runs()
    with ledger.tables() as tables:
        assert len(tables.patients(vote.id)) == 2
        assert load(tables.answer(vote.id, 1).values)["sums"].shape == (1, 4)


def test_a_head_points_along_its_probes_answer():
    question, _, sums = exchange(
        *((FORMAT2 / f"probe/{name}.medpriv").read_bytes() for name in ("request", "answer"))
    )
    model = load_model(FORMAT2 / "probe/model")
    assert model.features.spec == question.request.features and model.spec.snap
    directions = directions_of(model.network, model.spec.task)
    assert torch.allclose(directions, sums / sums.norm(), atol=1e-5)


def test_a_unet_that_snaps_opens():
    plain = load_model(folder := Path("release/model"))
    shutil.copy(FORMAT2 / "snapping/model.json", folder)
    assert load_model(folder).spec == plain.spec.model_copy(update={"snap": True}) != plain.spec


def test_stored_keys_open_a_signed_secure_sum(monkeypatch):
    monkeypatch.chdir(FORMAT2 / "secure")
    hub, parts = Party.load(COORDINATOR, Path("coordinator.keys"), Path("roster.yaml")), []
    asked = open_request(replace(hub, name="SiteA"), Path("request.medpriv").read_bytes(), math.inf)
    for name in ("SiteA", "SiteB"):
        signer, content = open_answer(hub, Path(f"{name}.medpriv").read_bytes())
        _, answer, sums = exchange(asked, content)
        assert signer == name and answer.statement.trust == "secure_sum"
        parts.append(sums)
    score = max(0, float(open_sum(parts)) / 4 + 0.5)
    assert score == pytest.approx(read_json(Path("validation.json"), version=1)["dice"], abs=1e-6)
    (run,) = (ledger := Ledger(Path("SiteA.ledger"))).runs()
    with ledger.tables() as tables:
        stored = load(tables.answer(run.id, 1).values)["sums"]
    assert run.budget.colluders == 0 and torch.equal(stored, parts[0])


def test_a_clustering_model_keeps_its_label_numbers():
    assert LabelClustering.load(FORMAT2 / "clustering.json").label_numbers == [0, 53]


def test_compact_scans_are_the_exact_ones():
    paths = Path("format3/request.medpriv"), Path("vote/request.medpriv")
    questions = (Question.read(unpack(path.read_bytes())) for path in paths)
    (compact,), (exact,) = (each.request.images_in(each.setup) for each in questions)
    assert (compact - exact).abs().max() < 0.02


def test_a_segresnet_keeps_its_regions():
    spec = load_model(Path("format3/nested")).spec
    assert (spec.network.kind, spec.task.ignore) == ("segresnet", 9)
    assert spec.task.regions == ((1, 2), (2,))
