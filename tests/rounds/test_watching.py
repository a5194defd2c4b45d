"""``--watch`` at a site and at the coordinator, with a folder whose files arrive badly."""

import shutil
import time
from pathlib import Path

import pytest

from medpriv.protocol import mailbox
from medpriv.protocol.roster import Keys, Roster
from medpriv.rounds.site import SiteRun
from medpriv.site import watching
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from tests.helpers import medpriv, read_statement, stop
from tests.rounds.support import (
    REQUEST,
    STAGED,
    charged,
    configure,
    coordinate,
    forgotten_plugins,  # noqa: F401
    service,
    site,
    spent,
)

A, B = SITES = ["SiteA", "SiteB"]
BOX, DAY = Path("box"), 24 * 3600
#: What Dropbox, Syncthing and OneDrive add to a name.
COPIES = " (Ann's conflicted copy 2027-01-01)", ".sync-conflict-20270101-101010-ABCDEFG", "-LAPTOP"
pytestmark = pytest.mark.usefixtures("forgotten_plugins")


class Clock:
    """Each pause of a watcher plays a step of the script, which may yield the seconds that pass.

    When the script has ended, Ctrl+C is pressed.
    """

    def __init__(self, script):
        self.script, self.now = script, 0.0

    def __getattr__(self, name):
        return getattr(time, name)

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        if (passed := next(self.script, "end")) == "end":
            raise KeyboardInterrupt
        self.now += passed or seconds


def during(script, command, *words):
    with pytest.MonkeyPatch.context() as patch:
        clock = Clock(iter(script))
        for module in (mailbox, watching):
            patch.setattr(module, "time", clock)
        return command(*words, "--watch")


@pytest.fixture
def study(apart):
    """Lay out a plan of five rounds, with signed messages."""

    def lay_out(trust="secure_sum"):
        own = {"privacy.trust": trust, "privacy.colluders": 0, "roster": "roster.yaml"}
        config = apart(**STAGED | own)
        BOX.mkdir()
        return config

    return lay_out


def site_a(*more):
    return medpriv("site", BOX, "--config", f"sites/{A}/site.yaml", *more)


def coordinator(*more):
    return coordinate("--answers", BOX, *more)


def put(name, content):
    (path := BOX / f"{name}.medpriv").write_bytes(content)
    return path


def doubled(path):
    return [Path(shutil.copy(path, path.with_stem(path.stem + ending))) for ending in COPIES]


def replies():
    return {int(path.suffixes[0][1:]): path for path in BOX.glob("reply-*-sitea.???.medpriv")}


def next_request():
    assert site(B) == 0 == coordinate("--answers", "answers", BOX)
    return REQUEST.read_bytes()


def asked():
    (path,) = BOX.glob("request-????????-???.medpriv")
    return int(path.stem[-3:]), path.read_bytes()


def answer(name):
    number, request = asked()
    return put(f"{name}-{number}", service(name).respond(request))


def answering(*names):
    while True:
        for name in names:
            answer(name)
        yield


def test_a_site_answers_each_round_once_however_its_requests_arrive(study, capsys, caplog):
    study()
    assert coordinate() == 0
    first = REQUEST.read_bytes()

    def script():
        for part in (b"", first[:300], first[:-9], first[:-9].ljust(len(first), b"\xff")):
            put("1", part)
            yield
        assert not replies() and not spent(A)
        put("1", first)
        yield
        whole = replies()[1].read_bytes()
        copies = [*doubled(BOX / "1.medpriv"), *doubled(replies()[1])]
        yield
        for path in copies[3:]:
            path.unlink()
        replies()[1].write_bytes(whole[:-1])
        yield
        assert replies()[1].read_bytes() == whole and charged(spent(A)) == [1]
        second = put("2", next_request())
        yield
        sent = replies()[2].read_bytes()
        second.unlink()  # A tool replaces it, and the first round's copies are still there.
        yield
        assert {n: path.read_bytes() for n, path in replies().items()} == {2: sent}

    assert during(script(), site_a, "--yes") == 130 and charged(spent(A)) == [2]
    said = capsys.readouterr()
    assert caplog.text.count("still being copied") == 1 and "Interrupted" in said.err
    assert said.out.count("Round 1 of 5. The reply") == 2


def test_one_approval_covers_a_plan_although_the_watcher_is_stopped(study, monkeypatch, capsys):
    study()
    assert coordinate() == 0
    first = put("1", REQUEST.read_bytes())

    def script():
        yield
        assert not spent(A) and capsys.readouterr().out.count("It waits.") == 1
        assert site(A, "--yes", request=first) == 0
        yield
        put("2", next_request())
        patch.setattr(SiteRun, "_draw", stop)
        yield

    def rest():
        for number in (3, 4, 5):
            put(str(number), next_request())
            yield

    with monkeypatch.context() as patch:
        assert during(script(), site_a) == 130 and charged(spent(A)) == [1]
    assert during(rest(), site_a) == 130 and next_request()
    assert charged(spent(A)) == [6] and read_statement(Path("run"))["sites"][A]["rounds"] == 5


def test_faulty_requests_stop_no_other_and_are_tried_again(study, monkeypatch, caplog):
    config, made = study("site"), {}
    for name, more in {"dear": ["--privacy.epsilon", 9], "odd": ["--steps", 2], "good": []}.items():
        assert coordinate("--output", name, *more) == 0
        made[name] = Path(name, "request.medpriv").read_bytes()
    half = config.record.load("site")
    prepare = half.prepare

    def crashing(own, *given):
        return 1 / 0 if own.request.rounds == 2 else prepare(own, *given)

    def script():
        (BOX / "folder.medpriv").mkdir()
        for name, content in {"junk": b"\0" * 99, "altered": made["good"] + b" "}.items():
            put(name, content)
        for name, content in made.items():
            put(name, content)
            yield
        yield 60
        assert charged(spent(A)) == [1]
        monkeypatch.setattr(half, "prepare", prepare)
        yield 60

    monkeypatch.setattr(half, "prepare", crashing)
    assert during(script(), site_a, "--yes") == 130 and charged(spent(A)) == [1, 1]
    for cause in ("policy.max_epsilon", "ZeroDivisionError", "it is damaged", "or altered"):
        assert caplog.text.count(cause) == 1


def test_the_coordinator_takes_each_answer_once_however_it_arrives(study, capsys):
    study()

    def script():
        request = asked()[1]
        whole = (path := answer(B)).read_bytes()
        doubled(answer(A))
        (own := next(BOX.glob("request-*"))).write_bytes(request[:-5])
        for part in (b"", whole[:200], whole[:-5]):
            path.write_bytes(part)
            yield 30 * DAY  # In the first round, operators take their time.
            assert asked() == (1, request)
        doubled(path), doubled(own)
        path.write_bytes(whole)
        yield
        assert asked()[0] == 2 and len([*BOX.glob("request-*")]) == 1
        answer(A), put("late", whole)
        yield DAY - 1
        assert asked()[0] == 2

    assert during(script(), coordinator) == 130
    assert "Round 2 of 5 waits for: SiteB" in capsys.readouterr().out
    assert during(answering(A, B), coordinator) == 0
    stated = read_statement(Path("run"))
    assert [charged(spent(name)) for name in SITES] == [[6], [6]] and "lost_sites" not in stated
    assert [own["rounds"] for own in stated["sites"].values()] == [5, 5]


@pytest.mark.parametrize(("more", "waits"), [(["--patience", 60], 60), ([], DAY)])
def test_patience_runs_from_a_rounds_first_answer(study, more, waits):
    study("site")

    def script():
        yield next(answering(A, B))
        yield 2 * waits
        answer(A)
        yield
        yield waits - 1
        assert asked()[0] == 2
        yield 2
        assert asked()[0] == 3
        yield from answering(A)

    assert during(script(), coordinator, *more) == 0
    assert read_statement(Path("run"))["lost_sites"] == {B: 2}


def test_a_refusal_is_not_waited_for_and_an_answer_outranks_it(study):
    study("site")

    def decline():
        request = put("copy", asked()[1])
        assert site(B, "--decline", request=request) == 0
        return Path(f"answers/{B}.medpriv").rename(BOX / f"z{asked()[0]}.medpriv")

    def script():
        answer(A), answer(B), decline()
        yield
        answer(A), decline()
        yield
        yield from answering(A)

    assert during(script(), coordinator) == 0
    assert read_statement(Path("run"))["lost_sites"] == {B: 2}


def test_files_that_a_tool_has_locked_are_tried_again(study, monkeypatch):
    study()

    def locked(*_, **__):
        raise PermissionError(13, "The file is in use")

    def script():
        answer(A), answer(B)
        for name in ("peek", "read_at_most"):
            patch.setattr(mailbox, name, locked)
            yield
        patch.undo()
        yield 60
        assert asked()[0] == 2

    with monkeypatch.context() as patch:
        assert during(script(), coordinator) == 130


def test_a_policy_that_is_lowered_lets_a_watched_study_go_on(study, capsys):
    study()

    def only_a():
        while True:
            assert site_a("--yes") == 0
            yield
            yield 9

    assert during(only_a(), coordinator, "--patience", 1) == 2
    assert "delete their replies" in capsys.readouterr().err
    configure(A, {"min_sites": 1})
    replies()[1].unlink()
    assert during(only_a(), coordinator, "--patience", 1) == 0 and charged(spent(A)) == [6]


def test_new_keys_void_only_that_sites_own_messages(study):
    study("site")

    def script():
        answer(A), answer(B)
        yield
        answer(B)
        (keys := Keys()).save(Path(f"sites/{B}/private/site.keys"))
        Roster({**Roster.load(Path("roster.yaml")).keys, B: keys.public}).save(Path("roster.yaml"))
        answer(A)

    assert during(script(), coordinator) == 130
    assert during(answering(A, B), coordinator) == 0
    assert "lost_sites" not in read_statement(Path("run"))
    assert [charged(spent(name)) for name in SITES] == [[6], [6]]


def test_a_validation_of_one_round_goes_through_the_folder_too(apart, finished, tmp_path, capsys):
    spec = PhantomSpec(sites=2, patients_per_site=1, validation=4, public=1, test=0, size=16)
    apart(**{"data.cases": write_phantoms(spec, tmp_path / "own"), "privacy.trust": "secure_sum"})
    given = ["--config", "coordinator.yaml", "--model", finished / "release/model"]
    command = ["validate", *given, "--output", "scores", "--answers", BOX, "--patience", 0]
    assert during(answering(A), medpriv, *command) == 2
    assert f"cannot be opened without {B}" in capsys.readouterr().err
    answer(B)
    assert during([], medpriv, *command) == 0
    assert [*read_statement(Path("scores"))["validation"]] == SITES
    assert [len(spent(name)) for name in SITES] == [1, 1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--watch"], "--watch needs --answers"),
        (["--answers", "coordinator.yaml", "--watch"], "--watch needs --answers"),
        (["--patience", 5], "--patience"),
        *((["--answers", BOX, "--watch", f"--patience={n}"], "--patience") for n in (-1, "nan")),
    ],
)
def test_options_that_cannot_work_are_refused(study, refused, words, cause):
    study()
    assert cause in refused(during, [], lambda *_: coordinate(*words))
