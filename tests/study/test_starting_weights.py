import hashlib
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from monai.networks.nets import SegResNet
from safetensors.torch import load_file, save_file

from medpriv import MedprivError
from medpriv.coordinator.maker import ModelMaker
from medpriv.protocol.links import MemoryLink
from medpriv.site.config import Policy, SiteConfig
from medpriv.site.service import SiteService
from medpriv.study.run import run_setup
from medpriv.study.setups import Coordinated
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from tests.helpers import (
    UNSAMPLED,
    medpriv,
    own_home,
    read_rows,
    read_statement,
    spending,
    train,
    write_rows,
)
from tests.study.test_networks import weights_of

DPSGD = ("--method", "dpsgd", "--privacy.epsilon", 2, *UNSAMPLED)


@pytest.fixture(scope="module")
def not_private(config, tmp_path_factory):
    run = tmp_path_factory.mktemp("open")
    with own_home(tmp_path_factory.mktemp("home")):
        assert train(config, run, "--method", "nonprivate") == 0
    return run


@pytest.mark.parametrize("form", ["bundle", "safetensors", "lightning"])
def test_public_weights_are_loaded_and_named(form, config, tmp_path, capsys):
    shape = {"spatial_dims": 2, "init_filters": 8, "blocks_down": [1, 2], "blocks_up": [1]}
    state = SegResNet(**shape, in_channels=2, out_channels=3).state_dict()
    (tmp_path / "zoo/models").mkdir(parents=True)
    file = tmp_path / {"bundle": "zoo/models/model.pt", "safetensors": "zoo.safetensors"}.get(
        form, "z.ckpt"
    )
    wrapped = {"epoch": 3, "state_dict": {f"net.{name}": t for name, t in state.items()}}
    if form == "safetensors":
        save_file(state, file)
    else:
        torch.save(wrapped if form == "lightning" else state, file)
    network = "{kind: segresnet, patch: [24, 24], channels: [8, 16], norm: group}"
    options = ["--model.network", network, "--model.training.freeze", "[convInit, 'down*']"]
    options += ["--model.keep_better", "false"]
    given = tmp_path / "zoo" if form == "bundle" else file
    assert train(config, tmp_path / "run", *DPSGD, *options, "--model.weights", given) == 0

    assert "conv_final.2.conv.weight" in capsys.readouterr().out
    after, statement = weights_of(tmp_path / "run"), read_statement(tmp_path / "run")
    assert {name for name in state if torch.equal(state[name], after[name])} == {
        name for name in state if name.startswith(("convInit", "down"))
    }
    sha256 = hashlib.sha256(file.read_bytes()).hexdigest()
    assert statement["epsilon"] == 2 and statement["started_from"][0]["sha256"] == sha256
    page = (tmp_path / "run/release/report.html").read_text()
    assert sha256 in page and str(tmp_path) not in page


@pytest.mark.parametrize("group", ["model", pytest.param("teachers", marks=pytest.mark.slow)])
def test_an_earlier_private_release_adds_its_spending(group, config, finished, cohort, tmp_path):
    run, options = tmp_path / "run", [f"--{group}.weights", finished / "release/model"]
    assert train(config, run, *options, "--privacy.epsilon", 2) == 0
    statement = read_statement(run)
    assert (statement["epsilon"], statement["delta"]) == pytest.approx((10, 2e-5))
    more = ["--input", cohort.parent / "images/public", "--output", tmp_path / "more"]
    assert medpriv("vote", "--run", run, *more, "--epsilon", 1) == 0
    assert read_statement(tmp_path / "more")["epsilon"] == 11
    assert train(config, tmp_path / "next", *DPSGD, "--model.weights", run) == 0
    assert read_statement(tmp_path / "next")["epsilon"] == 8 + 2 + 1 + 2


def test_frozen_teachers_keep_the_weights_that_were_sent(config, finished, tmp_path):
    options = ["--teachers.weights", finished, "--teachers.training.freeze", "[model.0]"]
    assert train(config, tmp_path, *options) == 0
    start, name = weights_of(finished), "model.0.conv.unit0.conv.weight"
    teachers = [load_file(file) for file in tmp_path.glob("private/sites/*/teachers/*")]
    assert len(teachers) == 6 and all(torch.equal(own[name], start[name]) for own in teachers)


def test_a_standing_ledger_counts_an_earlier_release_once(config, finished, tmp_path):
    standing = [*DPSGD, "--privacy.ledgers", tmp_path / "ledgers"]
    assert train(config, tmp_path / "a", *standing) == 0
    assert train(config, tmp_path / "b", *standing, "--model.weights", tmp_path / "a") == 0
    assert read_statement(tmp_path / "b")["epsilon"] == 4
    assert train(config, tmp_path / "c", *standing, "--model.weights", finished) == 0
    assert read_statement(tmp_path / "c")["epsilon"] == 4 + 8 + 2


@pytest.mark.parametrize("group", ["model", "teachers"])
@pytest.mark.parametrize("place", ["", "release/model", "release/model/weights.safetensors"])
def test_weights_without_privacy_on_these_patients_are_refused(
    place, group, config, not_private, tmp_path, capsys
):
    """This home has not seen that run, whose own folder shows whom it used."""
    options = [f"--{group}.weights", not_private / place, "--privacy.weights_are_public", "true"]
    assert train(config, tmp_path, *options) == 2
    assert "weights.safetensors: " in capsys.readouterr().err and not spending()


def test_weights_without_privacy_must_be_declared_public(config, not_private, tmp_path, capsys):
    others = write_phantoms(PhantomSpec(sites=1, patients_per_site=2, size=24, seed=5), tmp_path)
    rows = [row | {"patient": f"other {row['patient']}"} for row in read_rows(others)]
    options = [*DPSGD, "--data.cases", write_rows(others, rows), "--model.weights"]
    copied = shutil.copytree(not_private / "release/model", tmp_path / "copy")
    assert train(config, tmp_path / "run", *options, copied) == 2
    assert "weights_are_public" in capsys.readouterr().err
    assert (
        train(
            config, tmp_path / "run", *options, not_private, "--privacy.weights_are_public", "true"
        )
        == 0
    )
    assert read_statement(tmp_path / "run")["epsilon"] == 2


def test_unfit_or_private_weights_are_refused(config, finished, tmp_path, refused):
    (tmp_path / "broken.pt").write_bytes(b"not weights")
    save_file({"other.weight": torch.ones(2)}, tmp_path / "other.safetensors")
    (tmp_path / "teacher.safetensors").write_bytes(
        (teacher := next(finished.glob("private/sites/*/teachers/*"))).read_bytes()
    )
    names = ("broken.pt", "other.safetensors", "absent", "teacher.safetensors")
    for path in (*(tmp_path / name for name in names), teacher):
        assert str(path) in refused(train, config, tmp_path / "run", "--model.weights", path)


def test_only_declared_public_masks_are_trained_on(config, tmp_path, monkeypatch):
    seen = []

    def trainer(self, stage, checkpoint):
        return lambda _, scans, *rest: seen.extend(int(scan.mask().sum()) for scan in scans)

    monkeypatch.setattr(ModelMaker, "_trainer", trainer)
    assert train(config, tmp_path / "a", *DPSGD) == 0 and not seen
    declared = ["--data.public_masks_are_usable", "true", "--data.public_patients", "[phantom0000]"]
    assert train(config, tmp_path / "b", *DPSGD, *declared) == 0
    statement = read_statement(tmp_path / "b")
    assert len(seen) == 3 and all(seen) and statement["sites"]["pooled"]["patients"] == 5
    assert statement["started_from"][0]["name"].startswith("3 ")


@pytest.mark.parametrize("place", ["models", "linked"])
def test_weights_without_privacy_are_known_under_any_name(
    place, config, not_private, tmp_path, capsys
):
    model, given = not_private / "release/model", tmp_path / place
    if place == "models":
        shutil.copytree(model, given)
    else:
        given.symlink_to(model / "weights.safetensors")
    assert train(config, tmp_path / "run", *DPSGD, "--model.weights", given) == 2
    assert "NOT PRIVATE" in capsys.readouterr().err


def test_patients_who_were_public_stay_public(config, cohort, tmp_path, capsys):
    declared = ["--data.public_masks_are_usable", "true", "--data.public_patients", "[phantom0000]"]
    assert train(config, run := tmp_path / "run", *declared, "--model.pretraining.steps", 2) == 0
    with own_home(tmp_path / "another home"):
        assert train(config, tmp_path / "next", *DPSGD, "--model.weights", run) == 2
    assert "phantom0000" in capsys.readouterr().err
    more = ["--input", cohort.parent / "images/public", "--output", tmp_path / "more"]
    assert medpriv("vote", "--run", run, *more, "--epsilon", 1) == 0
    assert read_statement(tmp_path / "more")["started_from"] == read_statement(run)["started_from"]


def test_a_protected_mask_on_a_public_row_is_refused(config, cohort, tmp_path, capsys):
    rows = read_rows(cohort)
    private, public = (
        next(r for r in rows if r["split"] == split) for split in ("train", "public")
    )
    public["mask"] = private["mask"]
    options = ["--data.cases", write_rows(tmp_path / "cases.csv", rows), *DPSGD]
    assert train(config, tmp_path / "run", *options, "--data.public_masks_are_usable", "true") == 2
    assert private["mask"] in capsys.readouterr().err


def test_a_start_that_leaves_no_room_is_refused_uncharged(config, finished, tmp_path, refused):
    standing = [*DPSGD, "--privacy.ledgers", tmp_path / "ledgers", "--privacy.lifetime_epsilon"]
    start = ["--model.weights", shutil.copytree(finished / "release/model", tmp_path / "start")]
    assert "cap" in refused(train, config, tmp_path / "first", *standing, 9, *start)
    standing.append(11)
    assert train(config, tmp_path / "a", *standing) == 0
    assert "cap" in refused(train, config, tmp_path / "b", *standing, *start)
    assert train(config, tmp_path / "c", *standing) == 0
    assert read_statement(tmp_path / "c")["epsilon"] == 4


def test_a_site_elsewhere_enters_the_earlier_release_in_its_ledger(apart, finished):
    config = apart(**{"model.weights": finished, "privacy.epsilon": 2})
    own = SiteConfig.load(Path("sites/SiteA/site.yaml")).model_copy(
        update={"policy": Policy(unsigned=True)}
    )
    site = SiteService(own.model_copy(update={"lifetime_epsilon": 12, "lifetime_delta": 1e-4}))
    release = run_setup(Coordinated(config, MemoryLink({"SiteA": site.respond})))
    assert release.guarantee.epsilon == 10
    assert sorted(run.budget.epsilon for run in site.ledger.open().runs()) == [2, 8]


@pytest.mark.parametrize(
    "own", [{"precision": "16-mixed"}, {"policy": {"max_epsilon": 4, "unsigned": True}}]
)
def test_a_site_that_refuses_does_not_enter_the_earlier_release(apart, finished, own):
    config = apart(
        **{
            "model.weights": finished,
            "privacy.epsilon": 2,
            "method": "federated",
            "federated.sampling_rate": 1,
        }
    )
    given = yaml.safe_load((path := Path("sites/SiteA/site.yaml")).read_text())
    caps = {"lifetime_epsilon": 12, "lifetime_delta": 1e-4, "round_seconds": 0.01}
    path.write_text(yaml.safe_dump(given | caps | own))
    site = SiteService(SiteConfig.load(path))
    with pytest.raises(MedprivError):
        run_setup(Coordinated(config, MemoryLink({"SiteA": site.respond})))
    assert not site.ledger.open().runs()
