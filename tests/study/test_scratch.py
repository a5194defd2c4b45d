import re
from types import SimpleNamespace

import pytest

from medpriv.study.run_folder import RunFolder
from medpriv.support.floods import summarised
from medpriv.volumes.store import StoredScan
from tests.helpers import DPSGD, files_below, medpriv, train


@pytest.fixture
def used(monkeypatch):
    """The folders in which scans are stored."""
    create, folders = StoredScan.create, []
    monkeypatch.setattr(
        StoredScan, "create", lambda folder, *rest: folders.append(folder) or create(folder, *rest)
    )
    return folders


@pytest.mark.parametrize("more", [DPSGD, ["--dry-run"]])
def test_a_study_keeps_its_scans_where_it_is_told(config, tmp_path, used, more):
    (disk := tmp_path / "disk").mkdir()
    (disk / "mine.txt").touch()
    assert train(config, tmp_path / "run", "--runtime.scratch", disk, *more) == 0
    assert used and all(folder.is_relative_to(disk) for folder in used)
    assert [path.name for path in disk.iterdir()] == ["mine.txt"]


def test_a_site_keeps_its_scans_where_it_is_told(apart, tmp_path, used):
    apart()
    assert medpriv("coordinate", "--config", "coordinator.yaml") == 0
    used.clear()
    with (config := tmp_path / "sites/SiteA/site.yaml").open("a") as stream:
        stream.write("scratch: ../../disk\n")
    assert medpriv("site", "run/request.medpriv", "--config", config) == 0
    assert used and all(folder.resolve().is_relative_to(tmp_path / "disk") for folder in used)
    assert not files_below(tmp_path / "disk")


def test_a_site_warns_of_a_full_disk(apart, monkeypatch, capsys):
    apart()
    assert medpriv("coordinate", "--config", "coordinator.yaml") == 0
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10))
    config = "sites/SiteA/site.yaml"
    assert medpriv("site", "run/request.medpriv", "--config", config, "--dry-run") == 0
    assert re.search("Warning: .*SiteA/private/.*scratch", capsys.readouterr().out)


def test_a_resumed_run_clears_what_a_killed_one_left(tmp_path):
    killed, resumed = (RunFolder(tmp_path / "run", disk=tmp_path / "disk") for _ in range(2))
    with killed.locked():
        note = (killed.private / ".scratch").read_bytes()
    (killed.private / ".scratch").write_bytes(note)
    (killed.scratch / "scans").mkdir(parents=True)
    with resumed.locked():
        assert list((tmp_path / "disk").iterdir()) == [resumed.scratch] != [killed.scratch]


def test_scratch_may_be_a_link(tmp_path):
    (folder := RunFolder(tmp_path / "run")).private.mkdir(parents=True)
    (tmp_path / "disk").mkdir()
    folder.scratch.symlink_to(tmp_path / "disk")
    with folder.locked():
        assert folder.scratch.resolve() == tmp_path / "disk"


def test_a_run_keeps_a_flood_of_faults_in_its_private_folder(tmp_path):
    with (folder := RunFolder(tmp_path)).locked():
        summarised([f"fault {number}" for number in range(60)])
    assert len((folder.private / "faults.txt").read_text().splitlines()) == 60
