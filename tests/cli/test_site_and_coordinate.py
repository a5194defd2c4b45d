import os
import re
import shutil
from pathlib import Path

import pytest
import torch

from medpriv.methods.pate.teachers import Teacher
from tests.helpers import files_below, medpriv, read_statement
from tests.rounds.support import REQUEST, altered, configure, coordinate, site, spent


@pytest.fixture
def asked(apart):
    apart(**{"privacy.lifetime_epsilon": 8, "privacy.lifetime_delta": 1e-5})
    assert coordinate() == 0


def test_a_study_by_files_charges_each_site_once(asked, monkeypatch, capsys):
    assert site("SiteA", "--dry-run") == 0 and not spent("SiteA")
    assert site("SiteA") == site("SiteB") == 0
    first = Path("answers/SiteA.medpriv").read_bytes()
    monkeypatch.setattr(Teacher, "vote", None)
    assert coordinate() == site("SiteA") == 0
    assert Path("answers/SiteA.medpriv").read_bytes() == first and b"phantom" not in first
    assert coordinate("--answers", "answers") == 0
    assert read_statement(Path("run"))["sites"]["SiteA"]["bytes_sent"] == len(first)
    assert medpriv("ledger", "sites/SiteA/site.yaml") == 0
    assert [run.budget.epsilon for run in spent("SiteA")] == [8]
    assert coordinate("--output", "again") == 0
    assert site("SiteA", request="again/request.medpriv") == 2
    assert "lifetime cap" in capsys.readouterr().err


def test_bad_answers_are_named_and_a_missing_site_is_left_out(asked, capsys):
    assert site("SiteA") == 0
    good = (path := Path("answers/SiteA.medpriv")).read_bytes()
    bad = {
        "damaged": good[:-1] + b"!",
        "duplicate": good,
        "oversized": good + bytes(2**26),
        "another study": altered(good, lambda body, _: body.update(request="other")),
        "another round": altered(good, lambda body, _: body.update(round=2)),
        "not asked": altered(good, lambda body, _: body.update(site="Elsewhere")),
        "not finite": altered(good, lambda _, tensors: tensors["sums"].fill_(torch.nan)),
        "declares less": altered(good, lambda body, _: body["statement"].update(epsilon=1.0)),
        "not a medpriv message": b"",
    }
    for index, content in enumerate(bad.values()):
        Path(f"answers/bad{index}.medpriv").write_bytes(content)
    assert coordinate("--answers", "answers") == 2
    lines = capsys.readouterr().err.splitlines()
    for index, cause in enumerate(bad):
        assert [cause in line for line in lines if f"bad{index}" in line] == [True]
    assert coordinate("--answers", path) == 0
    statement = read_statement(Path("run"))
    assert (list(statement["sites"]), statement["missing_sites"]) == (["SiteA"], ["SiteB"])
    shutil.rmtree("run/release")
    assert site("SiteB") == coordinate("--answers", path, "answers/SiteB.medpriv") == 0
    assert list(read_statement(Path("run"))["sites"]) == ["SiteA", "SiteB"]


def test_a_site_refuses_before_it_spends(asked, capsys):
    honest = REQUEST.read_bytes()
    for cause, change in {
        "raw sums": lambda body: body.update(trust="aggregator"),
        "max_epsilon": lambda body: body.update(epsilon=9),
        "lifetime cap": lambda body: body.update(delta=0.5),
        "noise_multiplier": lambda body: body.update(noise_multiplier=0),
        "code size": lambda body: body.update(code_size=5),
        "codec": lambda body: body["codec"].update(kind="my.module.Codec"),
        "its codec": lambda body: body["codec"].update(blur=3),
        "names a file": lambda body: body.update(codec={"kind": "pca", "file": "codec.bin"}),
        "norm": lambda body: body["teachers"]["network"].update(norm="batch"),
        "too large": lambda body: body["teachers"]["network"].update(channels=[4, 10**6]),
        "max_steps": lambda body: body["teachers"]["training"].update(steps=10**5),
    }.items():
        REQUEST.write_bytes(altered(honest, lambda body, _, edit=change: edit(body["request"])))
        assert site("SiteA") == 2
        assert REQUEST.name in (error := capsys.readouterr().err) and cause in error
    for method in ("dpsgd", "nonprivate", "os.system"):
        configure("SiteA", {"methods": ["dpsgd", "nonprivate"]})
        REQUEST.write_bytes(altered(honest, lambda body, _, name=method: body.update(method=name)))
        assert site("SiteA") == 2
    assert not Path("answers").exists() and not spent("SiteA")


def test_a_lost_ledger_a_raised_cap_or_no_roster_is_refused(asked):
    assert site("SiteA", "--dry-run") == site("SiteB", "--dry-run") == 0
    Path("sites/SiteA/site.ledger").unlink()
    configure("SiteB", lifetime_epsilon=99)
    assert site("SiteA") == site("SiteB") == 2
    configure("SiteB", {"unsigned": False}, lifetime_epsilon=8)
    assert site("SiteB") == 2 and not spent("SiteB")


def test_a_site_overwrites_and_clears_away_only_its_own_answers(asked, monkeypatch):
    left, replace = [], Path.replace

    def die(source, target):
        if Path(target).parent.name == "answers":
            left.append(source)
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", die)
        assert site("SiteA") == site("SiteB") == 130
    for path in left:  # A kill may come before the first byte, which would say whose they are.
        path.touch()
    assert site("SiteA") == 0 and [path.exists() for path in left] == [False, True]
    assert site("SiteB") == 0 and site("SiteA", "--output", "answers/SiteB.medpriv") == 2
    assert files_below(Path("answers")) == ["SiteA.medpriv", "SiteB.medpriv"]
    assert len(spent("SiteA")) == 1


def test_a_folder_of_answers_may_hold_subfolders_and_system_files(asked, capsys):
    assert site("SiteA") == site("SiteB", "--output", "answers/by mail/b/SiteB.medpriv") == 0
    first, second = (path.read_bytes() for path in sorted(Path("answers").rglob("*.medpriv")))
    clutter = {
        "__MACOSX/._SiteA.medpriv": b"attributes",
        "._SiteA.medpriv": b"attributes",
        "Thumbs.db": b"\xd0\xcf",
        "$RECYCLE.BIN/$R1.medpriv": b"",
        "folder.medpriv/notes.txt": b"",
        "backup/SiteA.medpriv": first,
        "backup/SiteB.medpriv": second,
        "last year/SiteB.medpriv": altered(second, lambda body, _: body.update(request="other")),
        "by mail/cut.medpriv": second[:50],
    }
    for name, content in clutter.items():
        Path("answers", name).parent.mkdir(exist_ok=True)
        Path("answers", name).write_bytes(content)
    os.mkfifo("answers/pipe")
    assert coordinate("--answers", "answers") == 2
    assert re.findall(r"\w+\.medpriv", capsys.readouterr().err) == ["cut.medpriv"]
    Path("answers/by mail/cut.medpriv").unlink()
    assert coordinate("--answers", "answers", "run") == 0
    sites = read_statement(Path("run"))["sites"]
    assert [sites[name]["bytes_sent"] for name in ("SiteA", "SiteB")] == [len(first), len(second)]


def test_an_answer_counts_although_its_cap_states_less_than_its_run(apart):
    """At the cap's larger delta, the same noise has a smaller epsilon."""
    apart(**{"privacy.lifetime_epsilon": 7.5, "privacy.lifetime_delta": 1e-3})
    assert coordinate() == site("SiteA") == coordinate("--answers", "answers") == 0
    assert (read_statement(Path("run"))["epsilon"], spent("SiteA")[0].budget.epsilon) == (7.5, 8)


def test_a_coordinator_takes_no_train_rows(apart, cohort, capsys):
    apart()
    assert coordinate("--data.cases", cohort) == 2
    assert "only public and test rows" in capsys.readouterr().err
