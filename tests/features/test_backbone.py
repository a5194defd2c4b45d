import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from medpriv import MedprivError
from medpriv.features import backbone_files
from medpriv.features.backbone import find_backbone, load_backbone
from tests.helpers import files_below, write_backbone

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 32}
VIT = SIZES | {"intermediate_size": 8}
STORED = Path(__file__).parents[1] / "fixtures/format2/probe/model"


def write(folder, kind, settings, made="Model", **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = getattr(transformers, f"{kind}Config")(**settings)
        getattr(transformers, kind + made)(config).save_pretrained(folder, **options)
    return str(folder)


def sha256(folder):
    return load_backbone(str(folder)).sha256


def edited(source, folder, change, drop=()):
    path = shutil.copytree(source, folder) / "config.json"
    config = json.loads(path.read_text()) | change
    path.write_text(json.dumps({key: config[key] for key in sorted(config.keys() - {*drop})[::-1]}))
    return folder


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViTMAE", VIT),
        ("ViTMAE", VIT | {"mask_ratio": 0.0}),
        ("Swin", {"depths": [1, 1], "embed_dim": 8, "num_heads": [1, 1]}),
        ("ConvNext", {"depths": [1] * 4, "hidden_sizes": [8] * 4}),
        ("Yolos", VIT | {"image_size": [224, 224], "num_detection_tokens": 1}),
        ("ViT", VIT | {"num_channels": 1}),
        ("ViT", VIT | {"patch_size": 60}),
    ],
)
def test_a_model_without_a_token_for_each_square_is_refused(tmp_path, kind, settings):
    with pytest.raises(MedprivError, match=r": a backbone('s patch_size)? must"):
        load_backbone(write(tmp_path, kind, settings))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("ViT", VIT | {"image_size": 384}), ("DeiT", VIT), ("Dinov2WithRegisters", SIZES)],
)
def test_a_bright_square_changes_its_own_token_most(tmp_path, kind, settings):
    pictures = torch.full((2, 224, 224), 0.5)
    pictures[1, 64:96, 128:160] = 1
    plain, bright = load_backbone(write(tmp_path, kind, settings)).tokens(pictures).float()
    assert divmod(int((plain - bright).norm(dim=2).argmax()), 7) == (2, 4)


@pytest.mark.parametrize("change", [{"hidden_act": "sigmoid"}, {"layer_norm_eps": 1.0}])
def test_the_hash_covers_the_config(backbone, tmp_path, change):
    with pytest.raises(MedprivError, match="not among"):
        find_backbone([str(edited(backbone, tmp_path / "other", change))], sha256(backbone))


def test_the_hash_covers_which_weights_are_where(backbone, tmp_path):
    path = shutil.copytree(backbone, tmp_path / "other") / "model.safetensors"
    weights = {name: values.clone() for name, values in load_file(path).items()}
    one, two = [name for name in weights if name.endswith("fc1.weight")]
    save_file(weights | {one: weights[two], two: weights[one]}, path, {"format": "pt"})
    assert sha256(path.parent) != sha256(backbone)


def test_the_hash_is_the_same_however_the_library_holds_or_saves_a_model(tmp_path, monkeypatch):
    settings = SIZES | {"use_swiglu_ffn": True}
    first = load_backbone(write(tmp_path / "first", "Dinov2", settings))
    write(tmp_path / "shards", "Dinov2", settings, max_shard_size=20_000)
    older = {"transformers_version": "4.32.0", "_name_or_path": "/home/someone"}
    edited(tmp_path / "first", tmp_path / "older", older, ["use_mask_token", "stage_names"])
    load = transformers.Dinov2Model.from_pretrained

    def load_otherwise(*arguments, **options):
        network, loading = load(*arguments, **options)
        network.register_buffer("rest", torch.ones(3))
        return network, loading

    monkeypatch.setattr(transformers.Dinov2Model, "from_pretrained", load_otherwise)
    for name in ("shards", "older"):
        (other := load_backbone(str(tmp_path / name))).save(copy := tmp_path / f"{name} copy")
        assert other.earlier_sha256 != first.earlier_sha256
        assert other.sha256 == sha256(copy) == first.sha256
        assert "someone" not in (copy / "config.json").read_text()


def test_a_classifier_is_neither_hashed_nor_passed_on(tmp_path):
    own = load_backbone(write(tmp_path / "own", "ViT", VIT, "ForImageClassification"))
    own.save(tmp_path / "copy")
    own.network.save_pretrained(tmp_path / "as in earlier releases")
    assert sha256(tmp_path / "copy") == sha256(tmp_path / "as in earlier releases") == own.sha256
    assert not any("classifier" in name for name in load_file(tmp_path / "copy/model.safetensors"))


def test_a_stored_backbone_keeps_both_its_hashes(tmp_path):
    earlier = json.loads((STORED / "model.json").read_text())["features"]["backbone_sha256"]
    other = str(write_backbone(tmp_path))
    found = find_backbone([other, str(STORED / "backbone")], earlier)
    assert found.earlier_sha256 == earlier
    assert found.sha256 == "f25f53d95592787e4ea2d6ee5fc024a257995d662b0c332104c9282458d177df"


@pytest.mark.parametrize("is_card", [False, True])
def test_a_licence_is_passed_on(backbone, tmp_path, is_card):
    source = shutil.copytree(backbone, tmp_path / "source")
    readme = "---\ntags: []\nlicense: mit\n---\n" if is_card else "Our notes\nlicense: none"
    texts = {"LICENSE.txt": "Terms", "NOTICE": "By us", "README.md": readme, "notes.txt": "Ours"}
    for name, text in texts.items():
        (source / name).write_text(text)
    load_backbone(str(source)).save(copy := tmp_path / "copy")
    passed = {name: (copy / name).read_text() for name in files_below(copy) if name in texts}
    assert passed == dict([*texts.items()][: 2 + is_card])


def test_the_default_backbone_brings_its_licence_under_any_name(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(backbone_files, "USUAL_SHA256", sha256(backbone))
    load_backbone(str(backbone)).save(tmp_path)
    assert (tmp_path / "LICENSE").read_text().split()[:4] == [
        "Apache",
        "License",
        "Version",
        "2.0,",
    ]


def test_weights_that_changed_since_loading_are_not_passed_on(tmp_path):
    loaded = load_backbone(str(write_backbone(tmp_path / "source")))
    write_backbone(tmp_path / "other", hidden_size=8)
    (tmp_path / "other/model.safetensors").replace(tmp_path / "source/model.safetensors")
    with pytest.raises(MedprivError, match="changed"):
        loaded.save(tmp_path / "copy")


@pytest.mark.slow
def test_the_default_backbone_is_the_pinned_one():
    usual = load_backbone(backbone_files.USUAL)
    assert usual.files.folder.name == backbone_files.REVISIONS[backbone_files.USUAL]
    assert usual.sha256 == backbone_files.USUAL_SHA256 and usual.shows_squares()
