import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import yaml

from medpriv.labelling.inputs import find_scans
from medpriv.volumes.manifest import read_manifest
from tests.helpers import masks_below, medpriv, read_rows, train

OLD, NEW = ("t1", "t1ce", "t2", "flair"), ("t1n", "t1c", "t2w", "t2f")


def listed(folder, names, capsys, *options):
    for name in (*names, *(str(Path(n).with_name(f"._{Path(n).name}")) for n in names)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    assert medpriv("manifest", folder, *options) == 0
    data = yaml.safe_load(capsys.readouterr().out.split("\n\n")[1])["data"]
    return read_manifest(folder / "cases.csv", sequences=data["channels"]).cases, data


@pytest.mark.parametrize(
    ("case", "sequences", "patient"),
    [
        ("HGG/Brats18_CBICA_AAB_1/Brats18_CBICA_AAB_1_", OLD, "Brats18_CBICA_AAB"),
        ("a/BraTS20_Training_001_", OLD, "BraTS20_Training_001"),
        ("a/BraTS2021_00002_", OLD, "BraTS2021_00002"),
        ("a/BraTS-GLI-00008-001-", NEW, "BraTS-GLI-00008"),
    ],
)
def test_brats(tmp_path, capsys, case, sequences, patient):
    files = [f"{case}{name}.nii.gz" for name in (*sequences, "seg")]
    (row,), data = listed(tmp_path, [*files, *(f"b/nomask_{s}.nii" for s in OLD)], capsys)
    assert (row.patient, row.split, tuple(data["channels"])) == (patient, "train", OLD)
    assert [*row.images, row.mask] == [tmp_path / file for file in files]
    assert medpriv("manifest", tmp_path) == 2


def test_decathlon(tmp_path, capsys):
    described = {
        "modality": {"0": "FLAIR", "1": "T1w"},
        "labels": {"0": "background", "1": "edema"},
    }
    (tmp_path / "dataset.json").write_text(json.dumps(described))
    files = ["imagesTr/a_0001.nii.gz", "labelsTr/a_0001.nii.gz", "imagesTs/a_0002.nii.gz"]
    rows, data = listed(tmp_path, files, capsys, "--unlabelled-are-public")
    assert [(row.patient, row.split) for row in rows] == [("a_0001", "train"), ("a_0002", "public")]
    assert (data["channels"], data["classes"]) == (["flair", "t1"], {"edema": [1]})


def test_nnunet_with_regions(tmp_path, capsys):
    labels = {"background": 0, "whole": [1, 2], "core": 2}
    described = {"channel_names": {"1": "ADC", "0": "T2"}, "labels": labels}
    (tmp_path / "dataset.json").write_text(json.dumps(described))
    files = ["imagesTr/a_0000.nii.gz", "imagesTr/a_0001.nii.gz", "labelsTr/a.nii.gz"]
    (row,), data = listed(tmp_path, files, capsys)
    assert [*row.images, row.mask] == [tmp_path / file for file in files]
    assert (data["channels"], data["regions"]) == (["t2", "adc"], {"whole": [1, 2], "core": [2]})


def test_a_missing_sequence_fails_only_its_case(tmp_path):
    for name in ("a_t1", "a_flair", "a_seg", "b_t1"):
        (tmp_path / f"{name}.nii").touch()
    whole, partial = find_scans([tmp_path], Path("out"), ["flair", "t1"])
    assert [image.stem for image in whole.images] == ["a_flair", "a_t1"] and not whole.fault
    assert "0 files of the sequence flair" in partial.fault


def test_from_a_brats_folder_to_masks_in_its_numbers_and_scores(
    cohort, config, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for index, row in enumerate(read_rows(cohort)[:3]):
        image, mask = nib.load(row["image"]), nib.load(row["mask"]).get_fdata()
        Path(f"brats/{index}").mkdir(parents=True)
        parts = {"t1n": image.dataobj[..., 0], "t2f": image.dataobj[..., 1], "seg": 4 * mask}
        for name, values in parts.items():
            nib.Nifti1Image(values, image.affine).to_filename(
                f"brats/{index}/c{index}-{name}.nii.gz"
            )
    assert medpriv("manifest", "brats", "--test", 1) == 0
    settings = "--method nonprivate --data.cases brats/cases.csv --data.channels [FLAIR,T1] "
    settings += "--model.training.steps 60 --model.training.learning_rate 0.05 --data.classes"
    assert train(config, "run", *settings.split(), "{enhancing: 4}") == 0
    model = ["--model", "run/release/model"]
    assert medpriv("label", *model, "--input", "brats", "--output", "masks") == 0
    assert masks_below(Path("masks")) == [f"{n}/c{n}.nii.gz" for n in range(3)]
    assert np.unique(nib.load("masks/0/c0.nii.gz").dataobj).tolist() == [0, 4]
    scoring = ["--predictions", "masks", "--cases", "brats/cases.csv", "--output", "scores.csv"]
    assert medpriv("evaluate", *model, *scoring) == 0
    dice = json.loads(Path("run/private/scores.json").read_text())["test"]["dice"]
    assert f"enhancing,{round(dice, 4)}" in Path("scores.csv").read_text()
