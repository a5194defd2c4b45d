import logging
import shutil
import sqlite3
from contextlib import closing
from dataclasses import astuple
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace

import pytest

from medpriv import BudgetError, MedprivError
from medpriv.privacy import database
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.records import Answer, Cap
from tests.helpers import ROOT, medpriv
from tests.privacy.support import PLAN, STEP, flipped, sampled_bits, site

OLD = ROOT / "tests/fixtures/format1"


def write_ledger(path):
    vote = site(path, ["A"], Cap(delta=2e-5)).account("vote", PLAN, "test")
    vote.charge(STEP, secure=True, answer=Answer("asked", b"sums"))
    for _ in range(2):
        site(path, ["A", "B"]).account("steps", PLAN, "test").charge(STEP, secure=False)
    with vote.ledger.tables(write=True) as tables:
        tables.add_note({"set_aside": "another run"})
    return vote.ledger


def reading(ledger):
    with ledger.tables() as tables:
        runs = [(tables.run(run), tables.patients(run)) for run in tables.lists()]
        stored = [
            (tables.position(run), tables.answer(run, 1)) for run in ("vote", "steps", "none")
        ]
        return tables.id, astuple(tables.cap), runs, stored, tables.notes()


def attempt(action, *arguments, **options):
    try:
        return action(*arguments, **options)
    except MedprivError as error:
        assert "ledger" in str(error)
        return "refused"


@pytest.mark.parametrize("already_open", [False, True])
def test_a_flipped_bit_or_a_nul_is_refused_or_reads_the_same(tmp_path, already_open):
    ledger = write_ledger(tmp_path / "site.ledger")
    content, expected, refused = ledger.path.read_bytes(), reading(ledger), 0
    for bit in sampled_bits(content, 300):
        zeroed = content[: bit // 8] + b"\0" + content[bit // 8 + 1 :]
        for damaged in (flipped(content, bit), zeroed):
            ledger.path.write_bytes(damaged)
            found = attempt(lambda: reading(ledger if already_open else Ledger(ledger.path)))
            assert found in ("refused", expected), bit
            refused += found == "refused"
    assert refused > 300


def test_a_charge_after_damage_neither_hides_it_nor_passes_the_cap(tmp_path, monkeypatch):
    monkeypatch.setenv("MEDPRIV_HOME", str(tmp_path))  # So only the ledger counts the steps.
    ledger = write_ledger(tmp_path / "site.ledger")
    own = site(ledger.path, ["A", "B"])
    content, account = ledger.path.read_bytes(), own.account("steps", PLAN, "test")
    account.charge(STEP, secure=True)
    expected = reading(ledger)
    for bit in sampled_bits(content, 150):
        ledger.path.write_bytes(flipped(content, bit))
        assert attempt(own.account, "third", PLAN, "test") == "refused"
        if attempt(account.charge, STEP, secure=True) != "refused":
            assert attempt(reading, ledger) in ("refused", expected), bit


def test_a_damaged_answer_is_refused_however_long(tmp_path):
    account = site(path := tmp_path / "site.ledger").account("vote", PLAN, "test")
    account.charge(STEP, secure=True, answer=Answer("", b"a" * 50_000 + b"marker" + b"a" * 50_000))
    path.write_bytes(path.read_bytes().replace(b"marker", b"marked"))
    with pytest.raises(MedprivError, match="stored answer"):
        account.stored_answer(1)
    with pytest.raises(MedprivError, match="stored answer"):
        account.charge(STEP, secure=True, answer=Answer("", b"new"))


def test_a_ledger_that_is_replaced_while_open_is_refused(tmp_path):
    account = site(write_ledger(tmp_path / "site.ledger").path).account("steps", PLAN, "test")
    Ledger.open_or_create(tmp_path / "blank").path.replace(account.ledger.path)
    with pytest.raises(MedprivError, match="another ledger"):
        account.charge(STEP, secure=True)


def test_a_nul_in_the_path_is_refused(tmp_path):
    with pytest.raises(MedprivError, match="NUL"):
        Ledger.open_or_create(tmp_path / "a\0b")


@pytest.fixture
def old(tmp_path):
    """A format 1 ledger with a vote and two rounds, whose cap of 16 is spent."""
    return Path(shutil.copy(OLD / "site/site.ledger", tmp_path))


def test_an_old_ledger_is_not_rewritten_by_reading_or_by_a_refusal(old):
    before, vote = old.read_bytes(), Ledger(old).runs()[0]
    account = site(old, ["A"]).account(vote.id, vote.budget, "")
    assert account.stored_answer(1).values and medpriv("ledger", old) == 0
    with pytest.raises(BudgetError):
        account.charge(STEP, secure=True)
    with pytest.raises(BudgetError):
        site(old, ["A"]).account("new", PLAN, "")
    assert old.read_bytes() == before


@pytest.mark.parametrize("name", ["site/site.ledger", "../format2/site.ledger"])
def test_the_first_write_migrates_an_old_ledger_whole_or_not_at_all(tmp_path, name):
    path = Path(shutil.copy(OLD / name, tmp_path))
    before, vote = path.read_bytes(), (ledger := Ledger(path)).runs()[0]

    def content():
        with ledger.tables() as tables:
            runs = [(tables.run(run), tables.patients(run)) for run in tables.lists()]
            return tables.format, astuple(tables.cap), runs, tables.answer(vote.id, 1)

    _, *expected = content()
    with pytest.raises(ZeroDivisionError), ledger.tables(write=True) as tables:
        tables.add_note({})
        raise ZeroDivisionError
    assert path.read_bytes() == before
    with ledger.tables(write=True) as tables:
        tables.add_note({})
    assert content() == (3, *expected)
    path.write_bytes(path.read_bytes().replace(expected[-1].values[-16:], bytes(16)))
    with pytest.raises(MedprivError, match="checksum"):
        content()


@pytest.mark.parametrize(
    "harm",
    [
        """UPDATE runs SET budget = replace(budget, '"epsilon": 8', '"epsilon": 0')""",
        """UPDATE runs SET budget = replace(budget, '"epsilon": 8', '"epsilon": 1')""",
        "UPDATE runs SET budget = budget || char(0)",
        "UPDATE runs SET started = NULL",
        "DELETE FROM runs WHERE rowid = 1",
        "DELETE FROM charges WHERE rowid = 2",
        "UPDATE charges SET noise_multiplier = noise_multiplier / 2",
        "UPDATE charges SET sampling_rate = sampling_rate / 2",
        "UPDATE ledger SET max_epsilon = 8",
        "UPDATE ledger SET max_epsilon = 'x'",
        "UPDATE ledger SET format = 2",
        "DELETE FROM ledger",
    ],
)
def test_an_old_ledger_that_contradicts_itself_is_refused(old, harm):
    with closing(sqlite3.connect(old, isolation_level=None)) as db:
        assert db.execute(harm).rowcount
    with pytest.raises(MedprivError, match="damaged"):
        Ledger(old)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (PureWindowsPath(r"\\host\share\a #1.ledger"), "file:////host/share/a%20%231.ledger"),
        (PureWindowsPath(r"C:\data\a%2E.ledger"), "file:///C:/data/a%252E.ledger"),
        (PurePosixPath("/data/ü?.ledger"), "file:///data/%C3%BC%3F.ledger"),
    ],
)
def test_a_uri_never_names_a_host(path, expected):
    assert database.uri(path) == f"{expected}?mode=rw"


def test_a_write_is_flushed_through_the_disks_cache(tmp_path):
    with database.transaction(write_ledger(tmp_path / "site.ledger").path, write=True) as db:
        settings = [db.execute(f"PRAGMA {p}").fetchone()[0] for p in ("synchronous", "fullfsync")]
    assert settings == [3, 1]


def mount(monkeypatch, kinds):
    mounts = [SimpleNamespace(mountpoint=place, fstype=kind) for place, kind in kinds.items()]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)


@pytest.mark.parametrize(
    ("folder", "kind"),
    [
        (PurePosixPath("/my nfs/ledgers"), "nfs4"),
        (PurePosixPath("/my nfs/own/ledgers"), None),
        (PurePosixPath("/my nfs2"), None),
        (PureWindowsPath(r"\\host\share\a"), "a Windows share"),
        (PureWindowsPath(r"\\?\C:\a"), None),
    ],
)
def test_network_file_systems_are_recognised(folder, kind, monkeypatch):
    mount(monkeypatch, {"/": "ext4", "/my nfs": "nfs4", "/my nfs/own": "xfs"})
    assert database.network_kind(folder) == kind


def test_a_ledger_on_a_network_warns_once(tmp_path, monkeypatch, caplog):
    mount(monkeypatch, {tmp_path.resolve(): "nfs"})
    with caplog.at_level(logging.WARNING):
        Ledger(write_ledger(tmp_path / "site.ledger").path)
    assert caplog.text.count("locks may not hold") == 1
