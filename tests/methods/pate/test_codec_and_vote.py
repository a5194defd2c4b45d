import re
import shutil

import nibabel as nib
import pytest

from medpriv.methods.pate.teachers import Teacher
from medpriv.privacy.ledger import Ledger
from tests.helpers import (
    files_below,
    independent_epsilon,
    medpriv,
    read_rows,
    read_statement,
    train,
    write_rows,
)

AUTOENCODER = ("--codec.kind", "autoencoder", "--codec.steps", 3, "--codec.grid", "[8,8,4]")
PCA = ("--codec.kind", "pca", "--codec.grid", "[6,6,4]")


def test_a_dry_run_shows_pcas_rank_and_error(config, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("medpriv.methods.pate.codecs.pca._EXAMPLES", 250)
    assert train(config, tmp_path, *PCA, "--privacy.epsilon", 50, "--dry-run") == 0
    kept, best = re.search(r"PCA keeps (\d+)\D+(\d+)\D+\d+%", capsys.readouterr().out).groups()
    assert 1 < int(kept) == int(best) <= 6 * 6 * 4


@pytest.mark.slow
def test_a_released_codec_is_reused_by_its_hash(config, tmp_path):
    assert train(config, tmp_path / "a", *AUTOENCODER, "--painting.pretraining_steps", 2) == 0
    saved = [
        "--codec.kind",
        "autoencoder",
        "--codec.file",
        tmp_path / "a/release/codec.safetensors",
    ]
    assert train(config, tmp_path / "b", *saved, "--privacy.epsilon", 3) == 0
    assert train(config, tmp_path / "c", *AUTOENCODER, "--privacy.epsilon", 3) == 0
    a, b, c = (read_statement(tmp_path / name)["codec"]["sha256"] for name in "abc")
    assert a == b != c


@pytest.mark.slow
def test_a_codec_fits_on_named_public_masks_and_does_not_name_them(config, cohort, tmp_path):
    masks = cohort.parent / "masks/public"
    assert train(config, tmp_path / "a", *AUTOENCODER, "--codec.masks", masks) == 0
    assert train(config, tmp_path / "b", *AUTOENCODER) == 0
    assert read_statement(tmp_path / "a")["codec"] != read_statement(tmp_path / "b")["codec"]
    assert str(masks).encode() not in (tmp_path / "a/release/codec.safetensors").read_bytes()


@pytest.mark.parametrize("source", ["manifest", "folder", "copy"])
def test_fitting_on_a_train_row_is_refused(config, cohort, tmp_path, capsys, source):
    folder = cohort.parent / "masks/train"
    nib.save(nib.as_closest_canonical(nib.load(min(folder.iterdir()))), tmp_path / "other.nii")
    masks = {"manifest": cohort, "folder": folder, "copy": tmp_path / "other.nii"}[source]
    assert train(config, tmp_path / "run", *AUTOENCODER, "--codec.masks", masks) == 2
    assert "train row" in capsys.readouterr().err
    assert not (tmp_path / "run/private/run.json").exists()


def test_only_chosen_scans_are_charged_but_all_get_a_label(config, finished, tmp_path):
    assert train(config, tmp_path, "--votes.scans", 1) == 0
    statement = read_statement(tmp_path)
    assert len(statement["voted_on"]) == statement["sites"]["SiteA"]["events"][0]["count"] == 1
    assert files_below(tmp_path / "release") == files_below(finished / "release")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpsgd", "nonprivate"])
def test_every_method_can_start_from_pretraining(config, tmp_path, capsys, method):
    assert train(config, tmp_path, "--method", method, "--painting.pretraining_steps", 3) == 0
    assert "Pretraining: 3/3" in capsys.readouterr().out


@pytest.fixture
def trust():
    return "site"


@pytest.fixture
def vote(config, cohort, tmp_path, monkeypatch, trust):
    """Call ``medpriv vote`` on a study that has spent 8 of 11."""
    options = ["--privacy.lifetime_epsilon", 11, "--privacy.trust", trust]
    assert train(config, tmp_path / "study", *options, "--data.test_is_public") == 0
    monkeypatch.setattr(Teacher, "train", None)

    def run(output, *options, scans=cohort.parent / "images/test"):
        places = ["--run", tmp_path / "study", "--input", scans, "--output", tmp_path / output]
        return medpriv("vote", *places, *options)

    return run


@pytest.mark.parametrize("trust", ["site", "aggregator"])
def test_a_later_vote_reuses_the_teachers_and_is_charged_up_to_the_cap(
    vote, cohort, tmp_path, home, trust
):
    assert vote("more", "--epsilon", 2, "--dry-run") == 0
    assert vote("more", "--epsilon", 2) == 0
    assert files_below(tmp_path / "more/release/labels") == files_below(
        cohort.parent / "images/test"
    )
    statement = read_statement(tmp_path / "more")
    assert (statement["epsilon"], statement["delta"]) == (10, 2e-5)
    assert 1.97 < independent_epsilon(statement["sites"]["SiteB"]["runs"][1]["events"], 1e-5) <= 2
    assert vote("more", "--epsilon", 1) == vote("again", "--epsilon", 7) == 2
    assert len(Ledger(next(home.rglob("sitea.ledger"))).runs()) == 2


def test_a_later_vote_refuses_a_private_scan(vote, cohort, tmp_path, capsys):
    scan = shutil.copy(min((cohort.parent / "images/train").iterdir()), tmp_path / "new.nii.gz")
    assert vote("more", "--epsilon", 2, scans=scan) == 2
    assert "filed under phantom0000" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change", [{"patient": "PHANTOM0000"}, {"patient": "new", "split": "train"}]
)
def test_a_manifest_of_protected_patients_is_not_public(
    vote, config, cohort, tmp_path, capsys, change
):
    manifest = write_rows(tmp_path / "more.csv", [read_rows(cohort)[-1] | change])
    assert vote("more", "--epsilon", 2, scans=manifest) == 2
    assert train(config, tmp_path / "run", *AUTOENCODER, "--codec.masks", manifest) == 2
    assert capsys.readouterr().err.count("has a train row") == 2
    assert vote("study/release/more", "--epsilon", 2) == 2
