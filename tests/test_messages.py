"""A failure names its real cause, in a message short enough to read."""

import errno
import re
import sqlite3
import tempfile
from pathlib import Path

import pytest
from safetensors import SafetensorError

from medpriv import MedprivError, run_study
from medpriv.privacy.database import transaction
from medpriv.site.site import Site
from medpriv.support.errors import BudgetError
from medpriv.support.files import DISK_IS_FULL, write_atomically, writing
from medpriv.volumes.table import in_any_case
from tests.helpers import medpriv, read_rows, train, write_rows


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "No space left on device"),
        OSError(errno.EDQUOT, "Disk quota exceeded"),
        OSError("13824 requested and 12256 written"),
        RuntimeError("[enforce fail at inline_container.cc:664] . unexpected pos 704 vs 598"),
        SafetensorError("I/O error: No space left on device (os error 28)"),
    ],
)
def test_a_full_disk_is_named(config, tmp_path, home, capsys, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr("os.fsync", fail)
    assert train(config, tmp_path) == 2
    assert re.search(f"{re.escape(str(home))}.*{DISK_IS_FULL}", capsys.readouterr().err)
    assert not [*tmp_path.rglob("*.partial"), *home.rglob("*.partial")]


def test_another_error_is_not_taken_for_a_full_disk(tmp_path):
    with pytest.raises(PermissionError), writing(tmp_path):
        raise PermissionError(errno.EACCES, "Permission denied")


def test_a_ledger_on_a_full_disk_is_not_called_damaged(tmp_path):
    sqlite3.connect(path := tmp_path / "a.ledger").close()
    with (
        pytest.raises(MedprivError, match=f"a.ledger: {DISK_IS_FULL}"),
        transaction(path, write=True) as db,
    ):
        db.execute("PRAGMA max_page_count = 1")
        db.execute("CREATE TABLE answers (content)")


def test_a_finished_run_keeps_no_partial_files(config, tmp_path):
    for folder in ("", "private", "private/ledgers"):
        write_atomically(tmp_path / folder / ".0123456789abcdef.partial", "half")
    assert train(config, tmp_path, "--method", "federated", "--federated.sampling_rate", 1) == 0
    assert not list(tmp_path.rglob("*.partial"))


def test_a_flood_of_faults_is_summarised(cohort, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    row = read_rows(cohort)[0]
    rows = [row | {"patient": f"p{n}", "image": f"gone{n}.nii.gz"} for n in range(200)]
    (tmp_path / "gone199.nii.gz").write_text("no scan")
    assert medpriv("check", write_rows(tmp_path / "cases.csv", rows)) == 2
    *shown, last = capsys.readouterr().err.splitlines()
    assert len(shown) == 20 and any("gone199" in line for line in shown)
    whole = Path(last.rpartition(": ")[2])
    assert all(f"gone{n}.nii.gz" in whole.read_text() for n in range(200))
    assert whole.stat().st_mode & 0o077 == 0


def test_paths_in_the_wrong_case_list_their_folder_once(tmp_path, monkeypatch):
    (tmp_path / "scans").mkdir()
    for path in (paths := [tmp_path / f"scans/case{n}.nii" for n in range(20)]):
        path.touch()
    listed, iterdir = [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda folder: listed.append(folder) or iterdir(folder))
    assert all(in_any_case(tmp_path / "SCANS" / p.name.upper()).samefile(p) for p in paths)
    assert len(listed) == len(set(listed))


@pytest.mark.parametrize(
    ("error", "trust"), [(MedprivError, "site"), (BudgetError, "site"), (BudgetError, "secure_sum")]
)
def test_one_machine_gives_a_sites_reason(config, tmp_path, monkeypatch, error, trust):
    def answer(*_):
        raise error("Its own reason.")

    monkeypatch.setattr(Site, "answer", answer)
    options = {"method": "federated", "federated.sampling_rate": 1, "privacy.trust": trust}
    with pytest.raises(error, match="SiteA.*Its own reason"):
        run_study(config, tmp_path, options)
