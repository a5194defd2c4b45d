"""What medpriv adapt keeps, whom it uses, and where its model is refused."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from medpriv import MedprivError, load_model
from medpriv.adapting.tuning import Tuner
from tests.dpsgd.support import Module, loader, nothing_was_charged, privacy, trainer
from tests.helpers import files_below, medpriv, spending, write_rows
from tests.study.support import rows, save, scan_of, stated, study, write_config
from tests.study.test_standing_record import from_dicom

pytestmark = pytest.mark.usefixtures("in_own_folder", "offline")


@pytest.fixture
def same_home(adapted, home):
    shutil.copytree(adapted.home, home, dirs_exist_ok=True)


@pytest.fixture
def taught(monkeypatch):
    """Note whom each tuning would learn from, and give back the release, which is no better."""
    calls = []

    def tuned(tuner, patients, stage):
        calls.append(sorted(patients))
        return tuner.release

    monkeypatch.setattr(Tuner, "tuned", tuned)
    return calls


def adapt(model, cases, *more, output="ours"):
    table = write_rows(Path("own.csv"), cases)
    return medpriv("adapt", "--model", model, "--cases", table, "--output", output, *more)


def dice(folder, person):
    image, true = scan_of(person)
    found = np.asarray(load_model(folder).label(nib.Nifti1Image(image, np.eye(4))).dataobj)
    return 2 * (found * true).sum() / (found.sum() + true.sum())


def test_a_poor_release_learns_to_outline_new_patients(adapted):
    result = adapted.result
    assert result.is_tuned and result.patients == 4 and result.dice_after > 0.8
    assert result.dice_before == pytest.approx(dice(adapted.release, *result.held_out))
    assert dice(result.folder, "eve") > 0.8 > 0.5 > dice(adapted.release, "eve")


def test_only_the_model_is_left_and_it_names_no_patient(adapted):
    folder = adapted.result.folder
    assert files_below(folder) == ["model.json", "privacy.json", "weights.safetensors"]
    assert not [*folder.parent.glob(".*")]
    texts = [(folder / name).read_text() for name in ("privacy.json", "model.json")]
    assert json.loads(texts[0])["private"] is json.loads(texts[1])["privacy"]["private"] is False
    assert not any(f'"{case["patient"]}"' in text for case in adapted.cases for text in texts)


def test_a_release_that_is_no_worse_is_kept_and_still_marked(adapted, taught, capsys):
    assert adapt(adapted.release, adapted.cases) == 0
    (held,), printed = adapted.result.held_out, capsys.readouterr().out
    assert taught == [sorted({"ann", "bob", "cat", "dan"} - {held})]
    assert f"{adapted.result.dice_before:.3f}" in printed and "NOT PRIVATE" in printed
    kept, released = (load_file(f / "weights.safetensors") for f in (Path("ours"), adapted.release))
    assert all(torch.equal(kept[name], released[name]) for name in released)
    assert json.loads(Path("ours/privacy.json").read_text())["private"] is False
    assert not spending()
    assert study("later", rows("eve fay"), "--model.weights", adapted.release, "--dry-run") == 0


def test_its_patients_have_spent_nothing(adapted, same_home):
    assert study("later", adapted.cases) == 0 and stated("later") == 8


@pytest.mark.parametrize("copy", ["folder", "file", "bare tensors"])
def test_no_study_starts_from_it(adapted, copy, request, refused):
    """Only bare tensors need this machine's record. The others say what they are."""
    weights = adapted.result.folder / "weights.safetensors"
    if copy == "folder":
        start = shutil.copytree(weights.parent, "copy")
    elif copy == "file":
        start = shutil.copy(weights, "copy.safetensors")
    else:
        request.getfixturevalue("same_home")
        torch.save(load_file(weights), start := "copy.pt")
    options = "--model.weights", start, "--privacy.weights_are_public", "true"
    assert "medpriv adapt" in refused(study, "later", rows("eve fay"), *options)


def test_the_callback_refuses_its_layers(adapted, same_home):
    (module := Module()).borrowed = load_model(adapted.result.folder).network.cpu()
    with pytest.raises(MedprivError, match="medpriv adapt"):
        trainer(privacy(weights_are_public=True), max_steps=1).fit(module, loader())


def test_the_callback_refuses_its_network_on_another_machine(adapted):
    (module := Module()).borrowed = load_model(adapted.result.folder).network.cpu()
    with pytest.raises(MedprivError, match="medpriv adapt"):
        trainer(privacy(weights_are_public=True), max_steps=1).fit(module, loader())


def distilling(teacher):
    def loss(module, batch):
        taught = teacher(batch["image"].mean() * torch.ones(1, 1, 16, 16))
        return (module.network(batch["image"]) - taught.mean()).square().mean()

    return Module(loss=loss)


def test_the_callback_refuses_it_as_a_teacher_outside_the_state_dict(adapted):
    (model := load_model(adapted.result.folder)).to("cpu")
    student = distilling(lambda image: model.probabilities(image.movedim(0, 3)))
    with pytest.raises(MedprivError, match="medpriv adapt"):
        trainer(privacy(ledger="site.ledger"), max_steps=1).fit(student, loader())
    assert nothing_was_charged()


def test_the_callback_recognises_a_teacher_that_copied_its_layers(adapted, same_home):
    teacher = load_model(adapted.release).network.cpu()
    teacher.load_state_dict(load_file(adapted.result.folder / "weights.safetensors"))
    with pytest.raises(MedprivError, match="medpriv adapt"):
        trainer(privacy(ledger="site.ledger"), max_steps=1).fit(distilling(teacher), loader())
    assert nothing_was_charged()


def test_a_released_teacher_must_be_where_its_cost_is_counted(adapted, same_home):
    student = distilling(teacher := load_model(adapted.release).network.cpu().requires_grad_(False))
    with pytest.raises(MedprivError, match="outside the module"):
        trainer(privacy(), max_steps=1).fit(student, loader())
    student.teacher = teacher
    trainer(callback := privacy(), max_steps=1).fit(student, loader())
    assert callback.statement()["epsilon"] == 8 + 8


def test_its_weights_cannot_pass_for_the_release(adapted):
    shutil.copytree(adapted.release, "copy")
    shutil.copy(adapted.result.folder / "weights.safetensors", "copy")
    with pytest.raises(MedprivError, match="NOT PRIVATE"):
        load_model("copy")


def test_its_masks_are_marked_and_cannot_become_public(adapted, refused):
    (public,) = rows("open", "public")
    options = "--model", adapted.result.folder, "--input", public["image"], "--output", "masks"
    assert medpriv("label", *options) == 0
    assert "NOT PRIVATE" in Path("masks/NOT_PRIVATE.txt").read_text()
    cases = [*rows("eve fay"), public | {"mask": str(Path("masks/open.nii.gz").absolute())}]
    assert "medpriv adapt" in refused(
        study, "later", cases, "--data.public_masks_are_usable", "true"
    )


def test_its_export_is_not_private_even_beside_a_release(adapted):
    shutil.copytree(adapted.release.parent, "release", ignore=shutil.ignore_patterns("model"))
    model = shutil.copytree(adapted.result.folder, "release/model")
    assert medpriv("export", "--model", model, "--format", "bundle", "--output", "bundle") == 0
    (statement,) = Path("bundle").rglob("privacy.json")
    assert json.loads(statement.read_text())["private"] is False


def test_those_who_have_withdrawn_are_left_out_under_any_id(adapted, taught, caplog):
    listed = [*rows("ann bob"), *from_dicom("cat", "70311")]
    config = write_config("study", listed)
    config.write_text(config.read_text().replace("data:\n", "data:\n  cohort: ours\n"))
    for name in ("ann", "bob", "cat"):
        assert medpriv("withdraw", "--config", config, "--patient", name, "--by", "me") == 0
    again = [*rows("new", ids="ann"), *rows("bob", ids="copy"), *from_dicom("later", "70311")]
    assert adapt(adapted.release, again + rows("dan eve fay"), "--cohort", "ours") == 0
    assert len(taught[0]) == 2 and {*taught[0]} < {"dan", "eve", "fay"}
    assert "withdrawn: ann, copy, later." in caplog.text


def test_other_splits_are_never_learned_from(adapted, taught):
    assert adapt(adapted.release, rows("ann bob cat") + rows("dan", "test")) == 0
    assert len(taught[0]) == 2 and "dan" not in taught[0]


def test_a_table_needs_only_images_and_masks(adapted, taught):
    bare = [{key: case[key] for key in ("image", "mask")} for case in adapted.cases]
    assert adapt(adapted.release, bare) == 0 and len(taught[0]) == 3


def test_bad_input_is_named_and_leaves_nothing(adapted, refused):
    def message(cases, output="ours"):
        return refused(lambda: adapt(adapted.release, cases, output=output))

    first, *others = cases = rows("ann bob cat")
    empty = save("empty.nii.gz", 0 * scan_of("ann")[1])
    assert "1 train patient" in message([first])
    assert "needs a mask" in message([first | {"mask": ""}, *others])
    assert "both train and test" in message(cases + rows("other", "test", ids="ann"))
    assert "nothing to learn" in message([case | {"mask": empty} for case in cases])
    assert "lies in a release" in message(cases, adapted.release.with_name("ours"))
    assert "already exists" in message(cases, adapted.result.folder)
    assert not Path("ours").exists()
