import gzip
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
import torch
import yaml

from medpriv import load_model
from medpriv.models.model import Model, ModelSpec
from medpriv.models.network import build_network
from medpriv.models.review import Review
from medpriv.models.settings import NetworkSpec
from medpriv.site.site import Site
from medpriv.volumes.scans import Task
from tests.helpers import NOT_PRIVATE, TINY_STUDY, files_below, medpriv, read_csv, write_rows
from tests.volumes.dicom_support import OBLIQUE, write_seg, write_series

BALL = np.linalg.norm(np.indices((24, 20, 4)).T - [12, 9, 2], axis=-1).T
pytestmark = pytest.mark.usefixtures("in_own_folder")


@pytest.fixture(autouse=True)
def undoubted(monkeypatch):
    """These models are untrained, and the messages here are about the files."""
    monkeypatch.setattr("medpriv.models.model.review", lambda *_: Review(0))


def head(seed=0):
    return np.random.default_rng(seed).integers(0, 40, BALL.shape) + 200 * (BALL < 8) * (
        1 + (BALL < 4)
    )


def model_of(*channels):
    """Save an untrained model that marks some voxels."""
    task = Task(channels=channels, classes=("lesion",))
    spec = ModelSpec(task=task, network=NetworkSpec(patch=(24, 24), channels=(4, 8)))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = build_network(spec.network, task)
    list(network.parameters())[-1].data.zero_()
    Model(spec, network).save(Path("model"), NOT_PRIVATE)


def label(*words, output="out"):
    return medpriv("label", "--model", "model", "--output", output, "--input", *words)


def table(output="out"):
    return read_csv(Path(output, "labelling.csv"))


def test_a_series_and_its_nifti_copy_get_the_same_probabilities():
    model_of("flair")
    files = write_series("scan", head(), OBLIQUE)
    # Converters store the rows bottom up.
    copy = nib.Nifti1Image(head().astype("int16"), OBLIQUE).slicer[:, ::-1]
    copy.to_filename("copy.nii")
    assert label("scan", "copy.nii", "--probabilities") == 0
    for ending in (".probabilities.nii.gz", ".nii.gz"):
        one, other = (
            nib.as_closest_canonical(nib.load(f"out/{n}{ending}")) for n in ("scan", "copy")
        )
        assert np.array_equal(one.get_fdata(), other.get_fdata()) and np.ptp(one.get_fdata())
        assert np.allclose(one.affine, other.affine, atol=1e-3)
    for scan in ("scan", files[2]):
        mask = load_model("model").label(scan)
        assert np.array_equal(mask.dataobj, nib.load("out/scan.nii.gz").dataobj)


@pytest.mark.parametrize("kind", ["seg", "rtstruct"])
def test_a_dicom_mask_is_written_kept_and_scored(kind):
    model_of("flair")
    files = write_series("tree/a/1.2.3", head(), OBLIQUE)
    assert label("tree", output="nifti") == 0
    for status in ("labelled", "kept"):
        assert label("tree", "--format", kind, "--overlays") == 0
        (row,) = table()
        assert (row["mask"], row["status"], row["message"]) == (f"a/1.2.3.{kind}.dcm", status, "")
        assert row["lesion_ml"] == table("nifti")[0]["lesion_ml"] != "0.0"
    assert Path("out/a/1.2.3.png").exists()
    assert pydicom.dcmread(f"out/{row['mask']}").DeviceSerialNumber == load_model("model").digest()
    case = {"patient": "a", "site": "A", "split": "test", "image": files[0]}
    write_rows(Path("cases.csv"), [case | {"mask": "nifti/a/1.2.3.nii.gz"}])
    scoring = ["--predictions", "out", "--model", "model", "--output", "scores.csv"]
    assert medpriv("evaluate", "--cases", "cases.csv", *scoring) == 0
    assert read_csv(Path("scores.csv"))[0]["dice"] == "1.0"


def test_a_series_may_be_named_by_its_folder_its_files_or_a_manifest():
    model_of("flair")
    files = write_series("scan", head(), description=None)
    manifest = write_rows(Path("list.csv"), [{"image": files[0]}])
    for number, inputs in enumerate((["scan"], files, files[-1:], [manifest])):
        assert label(*inputs, "--format", "seg", output=f"out{number}") == 0
        assert [(r["mask"], r["message"]) for r in table(f"out{number}")] == [("scan.seg.dcm", "")]


def test_series_are_chosen_by_description_and_never_guessed(capsys, caplog):
    model_of("t1", "flair")
    visits = {
        "a": ["t2_tirm_dark-fluid", "Ax T1 FLAIR", "DWI"],
        "b": ["T1 SE", "FLAIR ax", "FLAIR repeated"],
        "c": ["T1 SE", "T2 TSE"],
    }
    for patient, descriptions in visits.items():
        for number, text in enumerate(descriptions):
            write_series(
                f"tree/{patient}/{number}", head(number), patient=patient, description=text
            )
    assert label("tree", "--format", "seg") == 2
    a, b, c = table()
    assert [Path(a[f"image_{name}"]).parent.name for name in ("t1", "flair")] == ["1", "0"]
    assert "a/2/001.dcm" in caplog.text and not a["message"]
    assert [row["status"] for row in (a, b, c)] == ["labelled", "failed", "failed"]
    assert "b/1/" in b["message"] and "b/2/" in b["message"] and "flair" in c["message"]
    assert "repeated" not in "".join(capsys.readouterr()) + b["message"]
    assert label("tree/b", "--sequence", "flair=repeat", output="chosen") == 0
    assert label("tree/b/0", "tree/b/2", output="named") == 0
    assert table("chosen")[0]["image_flair"] == table("named")[0]["image_flair"]
    assert table("chosen")[0]["image_flair"].endswith("b/2/001.dcm")
    assert label("tree", "--sequence", "t2=TSE") == 2 and "t1, flair" in capsys.readouterr().err


def test_sequences_on_two_grids_give_a_mask_on_the_first_and_a_note():
    model_of("t1", "flair")
    files = write_series("tree/t1", head(), OBLIQUE, description="T1")
    write_series("tree/flair", head()[::2], OBLIQUE @ np.diag([2, 1, 1, 1]))
    assert label("tree", "--format", "seg") == 0
    (row,), written = table(), pydicom.dcmread("out/t1.seg.dcm")
    assert "tree/flair" in row["message"] and written.Columns == 24
    source = written.ReferencedSeriesSequence[0].SeriesInstanceUID
    assert source == pydicom.dcmread(files[0]).SeriesInstanceUID


def test_patients_in_one_folder_get_a_mask_each_and_a_wrong_sequence_a_warning():
    model_of("flair")
    for patient, text in {"a": "FLAIR", "b": "T1 SE", "c": "head"}.items():
        write_series("flat", head(), patient=patient, description=text, name=f"{patient}{{}}")
    assert label("flat") == 0
    a, b, c = table()
    assert [row["mask"] for row in (a, b, c)] == ["a1.nii.gz", "b1.nii.gz", "c1.nii.gz"]
    assert [row["patient"] for row in (a, b, c)] == ["a", "b", "c"]
    assert not a["message"] and " t1" in b["message"] and "flat/c1" in c["message"]


def test_a_scan_that_is_not_dicom_is_refused_before_any_is_labelled(capsys):
    model_of("flair")
    write_series("tree/scan", head())
    nib.Nifti1Image(head().astype("int16"), OBLIQUE).to_filename("tree/scan.nii")
    assert label("tree", "--format", "rtstruct") == 2
    assert "scan.nii: " in capsys.readouterr().err
    assert not Path("out").exists()
    assert label("tree") == 0
    assert [row["mask"] for row in table()] == ["scan.nii.gz", "scan/001.nii.gz"]


@pytest.mark.slow
def test_a_whole_study_from_dicom_to_rtstruct_releases_no_tag(capsys, caplog, recwarn, monkeypatch):
    tags = set()
    for number in range(3):
        own = {"patient": f"MRN90817{number}", "description": "FLAIR Zebrafish"}
        own |= {"PatientName": f"Quixote{number}", "InstitutionName": "Saint Elsewhere"}
        files = write_series(f"export/{number}/scan", head(number), OBLIQUE, **own)
        if number:
            write_seg(f"export/{number}/outline.dcm", BALL < 4, files)
        header = pydicom.dcmread(files[0])
        tags |= {*own.values(), *(e.value for e in header if e.keyword.endswith("InstanceUID"))}
        tags |= {header.FrameOfReferenceUID, "Zebrafish"}
    recwarn.clear()  # highdicom quoted the names while it made the masks above.
    assert medpriv("manifest", "export", "--site", "North", "--unlabelled-are-public") == 0
    capsys.readouterr()  # It shows which series it took, by patient and description.
    data = {"cases": "export/cases.csv", "channels": ["flair"], "classes": {"lesion": 1}}
    Path("study.yaml").write_text(yaml.safe_dump(TINY_STUDY | {"data": data}))
    sent, respond = [], Site.respond

    def listen(site, request):
        sent.extend([request, respond(site, request)])
        return sent[-1]

    monkeypatch.setattr(Site, "respond", listen)
    assert medpriv("train", "--config", "study.yaml", "--output", "run") == 0
    options = ["--input", "export", "--output", "out", "--format", "rtstruct"]
    assert medpriv("label", "--model", "run/release/model", *options) == 0
    for number in range(3):
        written = pydicom.dcmread(f"out/{number}/scan.rtstruct.dcm")
        assert written.PatientID == f"MRN90817{number}"
        assert written.StructureSetROISequence[0].ROIName == "lesion"
    shown = [*capsys.readouterr(), caplog.text, *(str(each.message) for each in recwarn)]
    released = [Path("run/release", name) for name in files_below(Path("run/release"))]
    content = b"".join(
        gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        for file in released
    )
    assert [row.pop("patient") for row in table()] == [f"MRN90817{number}" for number in range(3)]
    shown += [cell for row in table() for name, cell in row.items() if name != "patient"]
    content += "".join([*shown, *map(str, released)]).encode() + b"".join(sent)
    assert sent and [tag for tag in tags if tag.encode() in content] == []
