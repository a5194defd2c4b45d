"""Withdrawing from studies on one machine."""

import json
from pathlib import Path

import pytest

from medpriv.methods.pate.teachers import Teacher
from medpriv.privacy.account import Account
from medpriv.site.withdrawal import withdraw
from medpriv.study.config_file import load_config
from medpriv.study.consent import roll_of
from medpriv.volumes import scans
from tests.helpers import masks_below, medpriv, read_statement, spending, stop
from tests.rounds.support import charged
from tests.study.support import rows, study, write_config

pytestmark = pytest.mark.usefixtures("in_own_folder")
VOTE = ["vote", "--run", "first", "--epsilon", 1]


def leave(patient, config="first.yaml"):
    return medpriv("withdraw", "--config", config, "--patient", patient, "--by", "Lee")


def counted(run, group="sites"):
    (site,) = read_statement(Path(run))[group].values()
    return site["patients"]


@pytest.fixture
def opened(monkeypatch):
    """The names of the scans that have been read."""
    names, read = set(), scans.read_volume

    def reading(path, *more):
        names.add(Path(path).name.partition(".")[0])
        return read(path, *more)

    monkeypatch.setattr(scans, "read_volume", reading)
    return names


@pytest.mark.parametrize("method", ["dpsgd", "pate", "nonprivate"])
def test_a_new_study_uses_them_in_no_split(method, opened, caplog):
    cases = rows("ann bob cat") + rows("open shut", "public") + rows("tim tom", "test")
    write_config("first", cases := cases + rows("val vic viv", "validation") * (method == "pate"))
    leavers = {"ann", "shut", "tom", "viv"} & {case["patient"] for case in cases}
    assert not any(map(leave, leavers))
    opened.clear()
    assert study("run", cases, method=method) == 0
    assert "bob" in opened and not leavers & opened and all(n in caplog.text for n in leavers)
    if method == "pate":
        assert masks_below(Path("run/release")) == ["labels/open.nii.gz"]
        assert counted("run", "validation") == 2
    assert method == "nonprivate" or counted("run") == 2


@pytest.mark.parametrize("method", ["dpsgd", "federated"])
def test_a_study_at_work_stops_and_resumes_with_an_empty_record(
    method, opened, monkeypatch, caplog
):
    """Somebody had withdrawn before it began, and is not counted."""
    cases, steps, charge = rows("ann bob cat dan"), ["--model.training.steps", 3], Account.charge
    roll = roll_of(load_config(write_config("first", cases)))
    withdraw(roll, "dan", "Lee")

    def late(account, *given, **options):
        if account.position().released:
            with pytest.raises(KeyboardInterrupt):  # It would wait for this very run.
                withdraw(roll, "ann", "Lee")
        return charge(account, *given, **options)

    with monkeypatch.context() as patch:
        patch.setattr("medpriv.site.withdrawal._waiting_for", stop)
        patch.setattr(Account, "charge", late)
        assert study("run", cases, *steps, method=method) == 2
    opened.clear()
    assert study("run", cases, *steps, method=method) == 0
    (site,) = read_statement(Path("run"))["sites"].values()
    assert (site["patients"], site["epsilon"]) == (3, 8) and "bob" in opened and "ann" not in opened
    assert sum(event["count"] for event in site["events"]) == 3
    assert "no checkpoint" not in caplog.text


@pytest.mark.parametrize(("per_site", "retrained"), [(4, []), (2, [1]), (3, [1, 1, 1])])
def test_a_later_vote_has_no_teacher_that_learned_from_them(per_site, retrained, monkeypatch):
    """With three teachers for the three who remain, the noise allows for one patient each."""
    cases = rows("ann bob cat dan") + rows("open", "public")
    assert study("first", cases, "--teachers.per_site", per_site, method="pate") == 0
    folder, trained, train = Path("first/private/sites/north"), [], Teacher.train
    last = json.loads((folder / "deal.json").read_text())["teachers"][-1]
    assert leave(last["patients"][0], write_config("other", cases)) == 0
    left = {file.name for file in folder.glob("teachers/*")}
    assert len(left) == per_site - 1 and last["weights"] not in left
    monkeypatch.setattr(Teacher, "train", lambda own: trained.append(own.cases) or train(own))
    assert medpriv(*VOTE, "--input", "open.nii.gz", "--output", "vote") == 0
    assert counted("vote") == 3 and charged(spending()["north"]) == [1, 1]
    assert list(map(len, trained)) == retrained
    assert last["patients"][0] not in {case.patient for own in trained for case in own}


def test_a_later_vote_refuses_their_scan_and_recalls_who_was_never_counted(refused):
    cases = rows("ann bob cat") + rows("open", "public")
    assert leave("ann", write_config("first", cases)) == 0
    assert study("first", cases, method="pate") == 0
    assert "withdrawn" in refused(medpriv, *VOTE, "--input", "ann.nii.gz", "--output", "theirs")
    assert medpriv(*VOTE, "--input", "open.nii.gz", "--output", "vote") == 0
    assert counted("vote") == 2


def test_all_teachers_go_if_an_earlier_release_did_not_say_which_is_whose():
    assert study("first", rows("ann bob") + rows("open", "public"), method="pate") == 0
    deal = json.loads((path := Path("first/private/sites/north/deal.json")).read_text())
    deal["teachers"] = [
        {key: hand[key] for key in ("patients", "seed")} for hand in deal["teachers"]
    ]
    path.write_text(json.dumps(deal))
    assert leave("ann") == 0 and not [*path.parent.glob("teachers/*")]
