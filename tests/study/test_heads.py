import hashlib
import json
import re
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from medpriv import MedprivError, load_model
from medpriv.coordinator.maker import ModelMaker
from medpriv.features.backbone import load_backbone
from medpriv.features.tokens import Features, Reader
from medpriv.models.networks.head import directions_of
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from tests.helpers import (
    UNSAMPLED,
    files_below,
    independent_epsilon,
    masks_below,
    medpriv,
    on_backbone,
    own_home,
    read_rows,
    read_statement,
    spending,
    stop,
    train,
    write_backbone,
    write_rows,
)

PAINTING = ("--painting.radius_mm", "[16,28]")
pytestmark = pytest.mark.usefixtures("offline", "repeatable_keys")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def label(model, scans, output):
    """Return the masks, having checked that each lies on its scan."""
    assert medpriv("label", "--model", model, "--input", scans, "--output", output) == 0
    assert masks_below(output) == files_below(scans)
    masks = [nib.load(output / name) for name in files_below(scans)]
    for mask, scan in zip(masks, (nib.load(scans / n) for n in files_below(scans)), strict=True):
        assert mask.shape == scan.shape[:3] and np.allclose(mask.affine, scan.affine)
    return np.concatenate([np.asarray(mask.dataobj).ravel() for mask in masks])


@pytest.fixture(scope="module")
def probed(config, backbone, tmp_path_factory):
    """A finished probe with a prior, whose backbone's own folder is gone."""
    home = tmp_path_factory.mktemp("probed")
    source = shutil.copytree(backbone, home / "tiny-vit")
    with own_home(home / "home"):
        assert train(config, home / "run", *on_backbone(source), *PAINTING) == 0
    shutil.rmtree(source)
    return home / "run"


def test_the_release_names_its_backbone_and_holds_no_path(probed, backbone, tmp_path_factory):
    statement, release = read_statement(probed), probed / "release"
    whitening = hashlib.sha256((release / "model/whitening.safetensors").read_bytes()).hexdigest()
    sha256 = load_backbone(str(backbone)).sha256
    named = {"name": "tiny-vit", "sha256": sha256, "whitening_sha256": whitening}
    assert statement["backbone"] == named
    assert any(sha256 in limit for limit in statement["limits"])
    assert sha256 in (release / "report.html").read_text()
    for name in files_below(release):
        content = (release / name).read_bytes()
        assert str(tmp_path_factory.getbasetemp()).encode() not in content, name
        assert b"phantom0000" not in content, name


def test_whoever_may_read_a_model_may_read_its_backbone(probed):
    model = probed / "release/model"
    assert len({(model / name).stat().st_mode for name in files_below(model)}) == 1


def test_the_model_folder_labels_on_its_own(probed, cohort, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = shutil.copytree(probed / "release/model", tmp_path / "copy")
    assert json.loads((model / "model.json").read_text())["format"] == 3
    assert label(model, cohort.parent / "images/test", tmp_path / "masks").any()


def nudge(path):
    tensors = {name: values.clone() for name, values in load_file(path).items()}
    tensors[min(tensors)] += 1
    save_file(tensors, path, {"format": "pt"})


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


def mistype(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hidden_size": "wide"}))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("backbone", shutil.rmtree),
        ("backbone/config.json", truncate),
        ("backbone/config.json", mistype),
        ("backbone/config.json", lambda path: path.unlink()),
        ("backbone/model.safetensors", truncate),
        ("backbone/model.safetensors", nudge),
        ("backbone/model.safetensors", lambda path: path.unlink()),
        ("whitening.safetensors", truncate),
        ("whitening.safetensors", nudge),
        ("whitening.safetensors", lambda path: path.unlink()),
    ],
)
def test_a_damaged_model_folder_gets_a_message(probed, tmp_path, name, damage):
    damage(shutil.copytree(probed / "release/model", tmp_path / "copy") / name)
    with pytest.raises(MedprivError, match=re.escape(f"{tmp_path / 'copy'}: ")):
        load_model(tmp_path / "copy")


@pytest.mark.parametrize("method", ["probe", "pate", "dpsgd", "federated", "nonprivate"])
def test_a_dry_run_writes_nothing(config, backbone, tmp_path, home, monkeypatch, capsys, method):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Reader, "tokens", None)
    assert (
        train(config, "run", *on_backbone(backbone, method), *PAINTING, *UNSAMPLED, "--dry-run")
        == 0
    )
    assert "tiny-vit" in capsys.readouterr().out and not [*tmp_path.iterdir(), *home.iterdir()]


def test_the_components_follow_from_public_numbers(config, cohort, tmp_path, capsys):
    wide = write_backbone(tmp_path / "wide", hidden_size=64)
    rows = [row for row in read_rows(cohort) if row["split"] == "public"]
    public = ["--data.cases", write_rows(tmp_path / "public.csv", rows)]

    def components(patients, epsilon, *more):
        """The coordinator is given no patient's data at all."""
        study = ["--sites", f"{{A: {patients}}}", "--privacy.epsilon", epsilon, *public, *more]
        places = ["--config", config, "--output", tmp_path / "run"]
        assert medpriv("coordinate", *places, *on_backbone(wide), *study, "--dry-run") == 0
        return int(re.search(r"Fit (\d+) components", capsys.readouterr().out)[1])

    most = components(1000, 8)
    assert components(5, 8) < most and components(1000, 0.02) < most
    assert components(1000, 8, "--model.backbone.components", 10) == 10


@pytest.mark.parametrize("trust", ["site", slow("aggregator")])
def test_an_interrupted_probe_resumes_at_no_cost(config, backbone, tmp_path, monkeypatch, trust):
    options, heads = [*on_backbone(backbone), "--privacy.trust", trust], []
    with monkeypatch.context() as patch:
        patch.setattr("medpriv.study.run.write_models", lambda _, p, __: heads.append(p) or stop())
        assert train(config, tmp_path, *options) == 130
    spent, whitening = spending(), (tmp_path / "private/whitening.safetensors").read_bytes()
    monkeypatch.setattr(Reader, "whitening", None)
    monkeypatch.setattr(Features, "vote", None)
    assert train(config, tmp_path, *options, "--model.backbone.slice_mm", 20) == 2
    assert train(config, tmp_path, *options) == 0
    assert spending() == spent and [len(runs) for runs in spent.values()] == [1, 1]
    assert (tmp_path / "release/model/whitening.safetensors").read_bytes() == whitening
    head = load_model(tmp_path / "release/model").network
    assert torch.equal(head.weight, heads[0].model.network.weight)
    assert read_statement(tmp_path)["epsilon"] == 8


@pytest.mark.parametrize("method", ["federated", "dpsgd"])
def test_a_backbone_cannot_be_added_on_resume(
    config, backbone, tmp_path, monkeypatch, refused, method
):
    with monkeypatch.context() as patch:
        patch.setattr(ModelMaker, "new_model", stop)
        assert train(config, tmp_path, "--method", method, *UNSAMPLED) == 130
    assert "model" in refused(train, config, tmp_path, *on_backbone(backbone, method), *UNSAMPLED)


@pytest.mark.parametrize(
    ("method", "more"),
    [
        slow("dpsgd", ()),
        slow("dpsgd", ("--dpsgd.per_site",)),
        ("federated", ()),
        slow("nonprivate", ()),
        slow("dpsgd", ("--dpsgd.per_site", "--styles", 2, *PAINTING)),
        slow("pate", ("--styles", 2, *PAINTING)),
        slow("federated", ("--federated.sampling_rate", 0.5, *PAINTING)),
        slow("probe", ("--control", *PAINTING)),
    ],
)
def test_every_method_trains_a_head(config, cohort, backbone, tmp_path, method, more):
    run = tmp_path / "run"
    assert train(config, run, *on_backbone(backbone, method), *UNSAMPLED, *more) == 0
    statement, model = read_statement(run), load_model(run / "release/model")
    assert statement["backbone"]["sha256"] == model.spec.features.backbone_sha256
    for member in getattr(model, "members", [model]):
        assert directions_of(member.network, member.spec.task).norm() == pytest.approx(1)
    masks = label(run / "release/model", cohort.parent / "images/test", tmp_path / "masks")
    assert masks.any() or "--dpsgd.per_site" in more  # Two noisy heads may agree nowhere.
    assert statement["private"] == (method != "nonprivate")
    if statement["private"]:
        for site in statement["sites"].values():
            assert 0 < independent_epsilon(site["events"], 1e-5) <= 8


def test_a_pate_head_labels_and_its_teachers_vote_again(config, cohort, backbone, tmp_path):
    source, run = shutil.copytree(backbone, tmp_path / "tiny-vit"), tmp_path / "run"
    options = [*on_backbone(source, "pate"), *PAINTING, "--data.test_is_public"]
    assert train(config, run, *options) == 0
    shutil.rmtree(source)
    scans = cohort.parent / "images/test"
    assert label(run / "release/model", scans, tmp_path / "masks").any()
    more = ["--input", scans, "--output", tmp_path / "more", "--epsilon", 2, "--scans", 1]
    assert medpriv("vote", "--run", run, *more) == 0
    assert files_below(tmp_path / "more/release/labels") == files_below(scans)
    statement = read_statement(tmp_path / "more")
    assert (statement["epsilon"], statement["backbone"]) == (10, read_statement(run)["backbone"])


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Two classes on oblong voxels, in an oblong field of view. One patient has no lesion."""
    spec = PhantomSpec(sites=1, patients_per_site=4, public=2, test=1, size=32, classes=2)
    manifest = write_phantoms(spec, tmp_path_factory.mktemp("awkward"))
    for path in manifest.parent.rglob("*.nii.gz"):
        volume = nib.load(path).slicer[3:29, ::2]
        healthy = path.match("masks/train/phantom0000_*")
        nib.save(nib.Nifti1Image(np.asarray(volume.dataobj) * (not healthy), volume.affine), path)
    return manifest


@pytest.mark.parametrize("method", ["probe", slow("dpsgd"), slow("federated"), slow("pate")])
def test_several_classes_and_sequences_on_any_grid(config, awkward, backbone, tmp_path, method):
    data = ["--data.cases", awkward, "--data.classes", "[rim,core]", "--data.channels", "[t1,fl]"]
    options = [*on_backbone(backbone, method), *data, *PAINTING, *UNSAMPLED]
    assert train(config, tmp_path / "run", *options, "--privacy.epsilon", 50) == 0
    model = load_model(folder := tmp_path / "run/release/model")
    assert model.spec.features.channels == (0, 1)
    assert directions_of(model.network, model.spec.task).norm(dim=1).tolist() == pytest.approx(
        [1, 1]
    )
    masks = label(folder, awkward.parent / "images/test", tmp_path / "masks")
    assert masks.any() and set(masks.tolist()) <= {0, 1, 2}
