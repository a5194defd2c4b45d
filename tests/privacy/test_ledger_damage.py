import logging
import random
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest

from medpriv import BudgetError, MedprivError
from medpriv.privacy import database
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.tables import Cap
from tests.helpers import ROOT, medpriv
from tests.privacy.test_ledger import PLAN, STEP

OLD = ROOT / "tests/fixtures/format1"


def write_ledger(path):
    ledger = Ledger.open_or_create(path, Cap(5, 1e-4))
    ledger.account("vote", PLAN, "test", patients=["A"]).charge(STEP, secure=True, answer=b"sums")
    for _ in range(2):
        ledger.account("steps", PLAN, "test", patients=["A", "B"]).charge(STEP, secure=False)
    return ledger


def reading(ledger):
    accounts = [ledger.account(run, PLAN, "test") for run in ("vote", "steps")]
    stored = [(account.position(), account.stored_answer()) for account in accounts]
    return ledger.id, ledger.cap, ledger.entries(frozenset("abc")), stored


def flipped(content, bit):
    changed = bytearray(content)
    changed[bit // 8] ^= 1 << bit % 8
    return changed


def sampled_bits(content, count):
    """Most of a page is empty, so take bits in and beside the bytes that are not zero."""
    used = [at for at in range(len(content)) if any(content[max(0, at - 1) : at + 2])]
    return random.Random(0).sample([8 * at + bit for at in used for bit in range(8)], count)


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


def test_a_charge_after_damage_neither_hides_it_nor_passes_the_cap(tmp_path):
    ledger = write_ledger(tmp_path / "site.ledger")
    content, account = ledger.path.read_bytes(), ledger.account("steps", PLAN, "test")
    account.charge(STEP, secure=True)
    expected = reading(ledger)
    for bit in sampled_bits(content, 150):
        ledger.path.write_bytes(flipped(content, bit))
        assert attempt(replace(account, run="third").charge, STEP, secure=True) == "refused"
        if attempt(account.charge, STEP, secure=True) != "refused":
            assert attempt(reading, ledger) in ("refused", expected), bit


def test_a_damaged_answer_is_refused_however_long(tmp_path):
    account = Ledger.open_or_create(tmp_path / "site.ledger").account("vote", PLAN, "test")
    account.charge(STEP, secure=True, answer=b"a" * 50_000 + b"marker" + b"a" * 50_000)
    path = account.ledger.path
    path.write_bytes(path.read_bytes().replace(b"marker", b"marked"))
    for use in (account.stored_answer, lambda: account.charge(STEP, secure=True, answer=b"new")):
        with pytest.raises(MedprivError, match="stored answer"):
            use()


def test_a_ledger_that_is_replaced_while_open_is_refused(tmp_path):
    account = write_ledger(tmp_path / "site.ledger").account("steps", PLAN, "test")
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
    before, ledger = old.read_bytes(), Ledger(old)
    vote = ledger.runs()[0]
    account = ledger.account(vote.id, vote.budget, "", patients=["A"])
    assert account.stored_answer() and medpriv("ledger", old) == 0
    for refused in (account, replace(account, run="new")):
        with pytest.raises(BudgetError):
            refused.charge(STEP, secure=True)
    assert old.read_bytes() == before


def test_the_first_write_migrates_an_old_ledger_whole_or_not_at_all(tmp_path, monkeypatch):
    path = Path(shutil.copy(OLD / "unfinished/private/ledgers/sitea.ledger", tmp_path))
    before, ledger = path.read_bytes(), Ledger(path)
    (vote,) = ledger.runs()
    answer = ledger.account(vote.id, vote.budget, "").stored_answer()
    account = ledger.account("new", PLAN, "test", patients=["A"])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("medpriv.privacy.records.Records.add_charge", lambda *_: 1 / 0)
        account.charge(STEP, secure=True)
    assert path.read_bytes() == before
    account.charge(STEP, secure=True)
    migrated = Ledger(path)
    assert (migrated.id, migrated.cap, migrated.runs()[0]) == (ledger.id, ledger.cap, vote)
    assert migrated.account(vote.id, vote.budget, "").stored_answer() == answer
    path.write_bytes(path.read_bytes().replace(answer[-16:], bytes(16)))
    with pytest.raises(MedprivError, match="checksum"):
        migrated.account(vote.id, vote.budget, "").stored_answer()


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
    with Ledger.open_or_create(tmp_path / "site.ledger").transaction() as db:
        settings = [db.execute(f"PRAGMA {p}").fetchone()[0] for p in ("synchronous", "fullfsync")]
    assert settings == [3, 1]


LINUX = "/dev/a / ext4 rw 0 0\nhost:/x /my\\040nfs nfs4 rw 0 0\n/dev/b /my\\040nfs/own xfs rw 0 0"
MACOS = "/dev/disk3 on / (apfs, local)\n//me@host/x on /Volumes/my share (smbfs, nodev)"


@pytest.mark.parametrize(
    ("folder", "mounts", "kind"),
    [
        (PurePosixPath("/my nfs/ledgers"), LINUX, "nfs4"),
        (PurePosixPath("/my nfs/own/ledgers"), LINUX, None),
        (PurePosixPath("/my nfs2"), LINUX, None),
        (PurePosixPath("/Volumes/my share/a"), MACOS, "smbfs"),
        (PurePosixPath("/Users/me"), MACOS, None),
        (PureWindowsPath(r"\\host\share\a"), "", "a Windows share"),
        (PureWindowsPath(r"\\?\C:\a"), "", None),
    ],
)
def test_network_file_systems_are_recognised(folder, mounts, kind):
    assert database.network_kind(folder, mounts) == kind


def test_a_ledger_on_a_network_warns_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(database, "_mounts", lambda: f"host:/x {tmp_path.resolve()} nfs rw 0 0")
    with caplog.at_level(logging.WARNING):
        Ledger(write_ledger(tmp_path / "site.ledger").path)
    assert caplog.text.count("locks may not hold") == 1
