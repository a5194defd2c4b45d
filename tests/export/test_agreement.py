"""An export draws what ``medpriv label`` draws, where medpriv cannot be imported."""

import json
import os
import subprocess
import sys

import nibabel as nib
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from monai.inferers import sliding_window_inference
from torch.nn.functional import interpolate

from medpriv.export.onnx_file import write_onnx
from medpriv.export.onnx_runner import OnnxModel
from medpriv.features.backbone import load_backbone
from medpriv.features.tokens import Features, Reader
from tests.export.conftest import FORMAT1, STATEMENT
from tests.helpers import ROOT, medpriv, write_backbone
from tests.models.cascades import cascade, seeded_weights
from tests.models.test_review import SPACING, learned, noise, prepared
from tests.models.test_review import head as raw_head

pytestmark = pytest.mark.slow
# One process for every export, since starting one takes longer than labelling.
EACH_RUNNER = """
import runpy, sys
scan, *folders = sys.argv[1:]
for folder in folders:
    for name in [name for name in sys.modules if name.split(".")[0] == "scripts"]:
        del sys.modules[name]
    sys.path[0], sys.argv[1:] = folder, ["--input", scan, "--output", f"{folder}/masks"]
    runpy.run_path(f"{folder}/run.py")
"""


@pytest.fixture(scope="module")
def models(unets, head, cascades):
    return unets | cascades | {"head": head, "format1": FORMAT1 / "model"}


@pytest.fixture(scope="module")
def expected(models, scan, tmp_path_factory):
    root = tmp_path_factory.mktemp("labelled")
    for name, model in models.items():
        assert medpriv("label", "--model", model, "--input", scan, "--output", root / name) == 0
    return {name: nib.load(root / name / scan.name) for name in models}


@pytest.fixture(scope="module")
def graphs(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("onnx")
    for name, model in models.items():
        output = root / f"{name}.onnx"
        assert medpriv("export", "--model", model, "--format", "onnx", "--output", output) == 0
    return root


@pytest.fixture
def python_without_medpriv(tmp_path):
    (shadows := tmp_path / "shadows").mkdir()
    for name in ("medpriv", "lightning"):
        (shadows / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")

    def run(*words):
        settings = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(shadows)}}
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True, **settings)
        assert done.returncode == 0, done.stderr

    return run


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def assert_agree(found, wanted, name):
    assert found.shape == wanted.shape and np.allclose(found.affine, wanted.affine)
    found, wanted = np.asarray(found.dataobj), np.asarray(wanted.dataobj)
    values = np.unique(wanted)[1:].tolist()
    others = {"2d": [4], "style": [4], "3d": [4, 7], "head": [1], "format1": [1]}
    assert values == others.get(name, [1, 2]), name
    for value in values:
        mask = wanted == value
        assert 20 < mask.sum() < 0.7 * mask.size and dice(mask, mask[::-1, ::-1]) < 0.9, name
        assert dice(found == value, mask) >= 0.99, name


def test_onnx_agrees_with_label(graphs, expected, scan, python_without_medpriv):
    runners = {name: graphs / f"{name}_runner" for name in expected}
    python_without_medpriv("-c", EACH_RUNNER, scan, *runners.values())
    for name, runner in runners.items():
        assert_agree(nib.load(runner / "masks" / scan.name), expected[name], name)


def test_the_listed_steps_are_enough_to_use_the_graph(graphs, expected, scan):
    """This follows the graph's metadata, and runs none of the exported code."""
    session = onnxruntime.InferenceSession(graphs / "2d.onnx")
    spec = json.loads(session.get_modelmeta().custom_metadata_map["model"])
    ras = nib.as_closest_canonical(original := nib.load(scan))
    channels = []
    for channel in np.moveaxis(ras.get_fdata(), 3, 0):
        ends = np.percentile(channel, 0.5), np.median(channel[channel > channel.mean()])
        channels.append((3 * (channel - ends[1]) / (ends[1] - ends[0])).clip(-3, 6))
    own = np.array(ras.shape[:3])
    working = np.rint(own * ras.header.get_zooms()[:3] / spec["task"]["spacing"]).astype(int)

    def resample(values, shape):
        smaller = interpolate(values[None], np.minimum(own, working).tolist(), mode="area")
        return interpolate(smaller, shape.tolist(), mode="trilinear")[0]

    def network(windows):
        return torch.from_numpy(session.run(["probabilities"], {"windows": windows.numpy()})[0])

    image = resample(torch.tensor(np.array(channels)).float(), working)
    box = (
        slice(None),
        *(slice(at.min(), at.max() + 1) for at in torch.where(image.amax(0) > -2.5)),
    )
    slices, chances = image[box].movedim(3, 0), torch.zeros_like(image[:1])
    blended = sliding_window_inference(
        slices, spec["network"]["patch"], 7, network, mode="gaussian"
    )
    chances[box] = blended.movedim(0, 3)
    mask = nib.Nifti1Image(np.uint8(4) * (resample(chances, own)[0] > 0.5).numpy(), ras.affine)
    back = nib.orientations.ornt_transform(*(nib.io_orientation(i.affine) for i in (ras, original)))
    assert_agree(mask.as_reoriented(back), expected["2d"], "2d")


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("format1", {"sliding windows"}),
        ("style", {"sliding windows", "resampling", "snapping"}),
        ("3d", {"sliding windows", "resampling", "largest component"}),
        ("head", {"outlining", "snapping"}),
        ("outline", {"outlining", "redrawing"}),
        ("flat", {"outlining", "redrawing", "correction"}),
    ],
)
def test_a_graph_names_its_guarantee_and_its_missing_steps_but_no_path(graphs, name, steps):
    file = graphs / f"{name}.onnx"
    onnx.checker.check_model(graph := onnx.load(file), full_check=True)
    metadata = {entry.key: json.loads(entry.value) for entry in graph.metadata_props}
    assert metadata["privacy"] == json.loads((graphs / f"{name}_runner/privacy.json").read_text())
    assert (
        metadata["privacy"]["epsilon"] == 50 if name == "head" else metadata["privacy"] == STATEMENT
    )
    listed = {*metadata["not_in_graph"]["before"], *metadata["not_in_graph"]["after"]}
    optional = {"sliding windows", "resampling", "snapping", "largest component", "outlining"}
    optional |= {"redrawing", "correction"}
    assert listed & optional == steps and "normalisation" in listed
    for place in (ROOT, sys.prefix, graphs.parent):
        assert os.fsencode(place) not in file.read_bytes()


def test_a_graph_refuses_and_reviews_as_its_model_does(tmp_path):
    model = cascade(is_corrected=False)
    model.known = learned(model.draw)
    write_onnx(model, STATEMENT, tmp_path / "model.onnx")
    exported, swapped = OnnxModel(tmp_path / "model.onnx"), prepared(raw_head(10)[::-1])
    assert exported.examine(prepared(noise()), SPACING)[0] is None
    found, wanted = (own.examine(swapped, SPACING)[1] for own in (exported, model))
    assert found.signs == wanted.signs != ()
    assert found.score == pytest.approx(wanted.score, abs=0.01)
    assert torch.allclose(
        *(own.draw(swapped, SPACING).tokens for own in (exported, model)), atol=0.01
    )


def test_a_cascades_graph_holds_its_backbone_once(tmp_path):
    """The exporter itself merges only small weights that are equal, so this backbone is wide."""
    wide = load_backbone(str(write_backbone(tmp_path / "wide", hidden_size=128)))
    reader = Reader(wide, [0, 1], 5)
    whitening = seeded_weights({"whitening.mean": [1024], "whitening.matrix": [1024, 32]})
    model = cascade(features=Features(reader, whitening), is_corrected=False)
    write_onnx(model, STATEMENT, tmp_path / "model.onnx")
    shapes = [tuple(own.dims) for own in onnx.load(tmp_path / "model.onnx").graph.initializer]
    matrices = sum(own.shape == (128, 128) for own in wide.network.parameters())
    assert shapes.count((128, 128)) == matrices > 0 and shapes.count((128, 3, 28, 28)) == 1


@pytest.mark.parametrize("name", ["3d", "head", "thin"])
def test_a_bundle_agrees_with_label(name, models, expected, scan, tmp_path, python_without_medpriv):
    output = tmp_path / "bundle"
    assert medpriv("export", "--model", models[name], "--format", "bundle", "--output", output) == 0
    config = output.rename(tmp_path / "moved bundle") / "configs/inference.json"
    options = ["--config_file", config, "--dataset_dir", scan.parent, "--output_dir", "2024"]
    python_without_medpriv("-m", "monai.bundle", "run", *options)
    assert_agree(nib.load(tmp_path / "2024" / scan.name), expected[name], name)
