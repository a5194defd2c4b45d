import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from monai.bundle import ConfigParser
from monai.networks.nets import UNet
from safetensors.torch import load_file

from medpriv.export import exporting
from medpriv.models.model import AveragedModel
from medpriv.support import publishing
from tests.export.conftest import FORMAT1, STATEMENT, untrained
from tests.helpers import files_below, medpriv, stop


def export(model, output, kind="bundle"):
    return medpriv("export", "--model", model, "--format", kind, "--output", output)


def read(path):
    return json.loads(path.read_text())


def test_a_bundle_holds_weights_for_plain_monai_and_says_what_it_needs(tmp_path, capsys):
    assert export(FORMAT1 / "model", tmp_path) == 0  # An empty folder will do.
    assert re.search(r"\b8\b.*1e-05", capsys.readouterr().out)
    network = UNet(**read(FORMAT1 / "model/model.json")["monai_unet"])
    network.load_state_dict(torch.load(tmp_path / "models/model.pt", weights_only=True))
    stored = load_file(FORMAT1 / "model/weights.safetensors")
    assert all(torch.equal(network.state_dict()[name], stored[name]) for name in stored)
    assert read(tmp_path / "privacy.json") == STATEMENT
    needed = {line.split("==")[0] for line in (tmp_path / "requirements.txt").read_text().split()}
    assert {"monai", "torch", "fire", "nibabel"} <= needed
    assert not needed & {"medpriv", "lightning", "transformers", "onnxruntime"}


@pytest.mark.parametrize("place", ["styles/style1/model", "average/north"])
def test_a_style_or_a_member_takes_its_releases_statement(unets, place, tmp_path, capsys):
    assert export(unets["2d"].parent / place, tmp_path / "out") == 0
    assert read(tmp_path / "out/privacy.json") == STATEMENT
    assert "Warning" not in capsys.readouterr().out


def test_monai_takes_no_class_name_for_code(unets, tmp_path):
    assert export(unets["3d"], tmp_path / "out") == 0
    parser = ConfigParser({"meta": read(tmp_path / "out/configs/metadata.json")})
    assert parser.get_parsed_content("meta")["label_classes"] == {"4": "_1/0", "7": "_core"}


def test_a_model_without_its_release_keeps_its_own_guarantee_and_warns(tmp_path, capsys):
    untrained([16, 16], ["lesion"]).save(
        tmp_path / "model", statement := {"private": False, "epsilon": None, "delta": None}
    )
    assert export(tmp_path / "model", tmp_path / "out") == 0
    shown = capsys.readouterr().out
    assert "NOT PRIVATE" in shown and "privacy.json" in shown
    assert read(tmp_path / "out/privacy.json") == {"format": 1} | statement
    assert "NOT PRIVATE" in (tmp_path / "out/docs/README.md").read_text()


def test_another_releases_statement_is_refused(tmp_path, capsys):
    shutil.copytree(FORMAT1 / "model", tmp_path / "model")
    (tmp_path / "privacy.json").write_text(json.dumps(STATEMENT | {"epsilon": 1}))
    assert export(tmp_path / "model", tmp_path / "out") == 2
    assert "privacy.json" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("kind", "output", "present"),
    [
        ("bundle", "out", "out/notes"),
        ("bundle", "out", "out"),
        ("onnx", "a.onnx", "a.onnx"),
        ("onnx", "a.onnx", "a_runner/notes"),
    ],
)
def test_nothing_is_overwritten(kind, output, present, tmp_path, capsys):
    (tmp_path / present).parent.mkdir(exist_ok=True)
    (tmp_path / present).write_text("mine")
    assert export(FORMAT1 / "model", tmp_path / output, kind) == 2
    assert present.partition("/")[0] in capsys.readouterr().err
    assert files_below(tmp_path) == [present] and (tmp_path / present).read_text() == "mine"


def test_an_interrupted_export_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("medpriv.export.wording.bundle_readme", stop)
    assert export(FORMAT1 / "model", tmp_path / "out") == 130
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def untraced(monkeypatch):
    """Tracing takes seconds. These graphs hold just their model's digest."""
    monkeypatch.setattr(exporting, "write_onnx", lambda m, _, file: file.write_text(m.digest()))


def killed_export(moment, *words):
    """Die before an export's nth move or, if it makes fewer, before it tidies up."""
    if child := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 137
        return
    try:
        move, remove, left = publishing.rename_durably, shutil.rmtree, iter(range(moment))
        publishing.rename_durably = lambda *paths: (
            os._exit(137) if next(left, None) is None else move(*paths)
        )
        shutil.rmtree = lambda path, **options: (
            os._exit(137) if path.suffix == ".partial" else remove(path, **options)
        )
        export(*words)
    finally:
        os._exit(1)


@pytest.mark.parametrize(
    ("kind", "moment"), [("bundle", 0), ("bundle", 1), ("bundle", 2), ("onnx", 2), ("onnx", 3)]
)
def test_a_killed_export_is_finished_by_the_same_command(kind, moment, untraced, tmp_path):
    name = "a.onnx" if kind == "onnx" else "a"
    assert export(FORMAT1 / "model", tmp_path / "calm" / name, kind) == 0
    killed_export(moment, *(words := (FORMAT1 / "model", tmp_path / "killed" / name, kind)))
    assert export(*words) == 0
    calm, killed = (
        {path.relative_to(root): path.is_file() and path.read_bytes() for path in root.rglob("*")}
        for root in (tmp_path / "calm", tmp_path / "killed")
    )
    assert calm == killed and not [path for path in killed if path.suffix == ".partial"]
    assert export(*words) == 2


def test_half_an_export_is_not_finished_with_another_model(unets, untraced, tmp_path):
    killed_export(2, unets["2d"], graph := tmp_path / "a.onnx", "onnx")
    assert export(unets["style"], graph, "onnx") == 2 and not graph.exists()
    shutil.rmtree(tmp_path / "a_runner")
    assert export(unets["2d"], graph, "onnx") == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.onnx", "a_runner"]


def test_an_export_at_work_is_not_taken_for_a_killed_one(tmp_path, monkeypatch):
    write, statuses = exporting.write_bundle, []

    def write_and_meet_another(*given):
        write(*given)
        statuses.append(export(FORMAT1 / "model", tmp_path / "out"))

    monkeypatch.setattr(exporting, "write_bundle", write_and_meet_another)
    assert export(FORMAT1 / "model", tmp_path / "out") == 0 and statuses == [2]
    assert (tmp_path / "out/models/model.pt").is_file()


@pytest.mark.parametrize("kind", ["onnx", "bundle"])
def test_a_backbones_licence_is_passed_on(kind, cascades, untraced, tmp_path):
    model = Path(shutil.copytree(cascades["outline"], tmp_path / "model"))
    (model / "backbone/LICENSE").write_text(terms := "Give every recipient these terms.")
    assert export(model, tmp_path / "out", kind) == 0
    assert files_below(tmp_path / "out/licences") == ["backbone/LICENSE"]
    assert (tmp_path / "out/licences/backbone/LICENSE").read_text() == terms


@pytest.mark.parametrize("library", ["onnx", "onnxscript"])
def test_only_onnx_needs_the_extra(library, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, library, None)
    assert export(FORMAT1 / "model", tmp_path / "out", "onnx") == 2
    assert "pip install 'medpriv[export]'" in capsys.readouterr().err
    assert export(FORMAT1 / "model", tmp_path / "out") == 0


def test_what_one_graph_cannot_hold_is_sent_to_the_bundle(tmp_path, monkeypatch, capsys):
    pair = [untrained(patch, ["lesion"]) for patch in ([16, 16], [8, 8, 8])]
    AveragedModel(pair, [1, 1], ["flat", "deep"]).save(tmp_path / "model", STATEMENT)
    assert export(tmp_path / "model", tmp_path / "out", "onnx") == 2
    assert "--format bundle" in capsys.readouterr().err
    monkeypatch.setattr("medpriv.export.onnx_file._MOST_BYTES", 100)
    assert export(tmp_path / "model/flat", tmp_path / "out", "onnx") == 2
    assert "--format bundle" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
