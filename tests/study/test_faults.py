"""Each method under faults. It resumes or refuses, and its ledgers cover all that it released."""

import hashlib
import multiprocessing
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from functools import cache
from itertools import count

import pytest

from medpriv.privacy import database, mechanism
from medpriv.privacy.account import Account
from medpriv.privacy.database import transaction
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.register import register_in
from medpriv.study.run_folder import RunFolder
from tests.helpers import UNSAMPLED, believe_votes, own_home, read_statement, train

pytestmark = pytest.mark.parametrize("method", ["pate", "dpsgd", "federated"])
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__, "medpriv.cli.studies", "torch._dynamo"])


class Run:
    """A run and its standing record in one folder, and each noisy value that it has drawn."""

    def __init__(self, config, folder, method):
        self.config, self.folder, self.method = config, folder, method
        self.output = folder / "run"
        self.released = {}

    def attempt(self, at_write=lambda: None, at_release=lambda: None):
        """Train. Call back before a file is put in place, and after a noisy value has left."""
        put_in_place = os.replace

        def replace(source, target):
            if target.is_relative_to(self.folder) and "scratch" not in target.parts:
                at_write()
            put_in_place(source, target)

        def noisy_sum(*arguments, **options):
            noisy = mechanism.noisy_sum(*arguments, **options)
            if noisy is not None:
                self.released[hashlib.sha256(noisy.numpy().tobytes()).hexdigest()] = len(noisy)
            at_release()
            return noisy

        with own_home(self.folder / "home"), pytest.MonkeyPatch.context() as patch:
            patch.setattr("pathlib.Path.replace", replace)
            patch.setattr("medpriv.rounds.site.noisy_sum", noisy_sum)
            patch.setattr("medpriv.dpsgd.run.noisy_sum", noisy_sum)
            patch.setattr("medpriv.models.training._CHECKPOINT_SECONDS", 0)
            register_in.cache_clear()  # As in a new process.
            short = ["--model.training.steps", 2, "--teachers.per_site", 1, *UNSAMPLED]
            return train(self.config, self.output, "--method", self.method, *short)

    def snapshot(self, folder):
        """Keep what would be left if the process were killed now. Return the way back to it."""
        shutil.copytree(self.folder, folder)
        released = dict(self.released)

        def restore():
            shutil.rmtree(self.folder)
            shutil.copytree(folder, self.folder)
            self.released = dict(released)
            return self

        return restore

    def charged(self):
        runs = (run for path in self.folder.rglob("*.ledger") for run in Ledger(path).runs())
        return sum(event.count for run in runs for event in run.events)

    def finished_work(self):
        kept = self.output.glob("private/sites/*/teachers/[!.]*")
        return {path: path.stat().st_mtime_ns for path in kept}

    def finish(self):
        assert self.charged() >= sum(self.released.values())
        before = self.finished_work()
        assert self.attempt() == 0
        assert self.finished_work().items() >= before.items()
        assert self.charged() >= sum(self.released.values()) > 0
        assert read_statement(self.output)["epsilon"] == 8


@pytest.fixture
def run(config, tmp_path, method):
    return Run(config, tmp_path / "machine", method)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["at_release", "at_write"])
def test_a_crash_at_any_release_or_write(run, tmp_path, moment):
    crashes = []

    def crash():
        crashes.append(run.snapshot(tmp_path / str(len(crashes))))

    assert run.attempt(**{moment: crash}) == 0 and len(crashes) >= 2
    for restore in crashes:
        restore().finish()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "number"), [("at_release", 1), *(("at_write", n) for n in (1, 5, 8))]
)
def test_a_full_disk(run, capsys, moment, number):
    calls, limits = count(1), resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk():
        if next(calls) == number:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))

    try:
        status = run.attempt(**{moment: fill_disk})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and "Error: " in capsys.readouterr().err
    run.finish()


def die_in_a_run(run, pipe, tear):
    def at_release():
        pipe.send(run.released)
        if not tear:
            os.kill(os.getpid(), signal.SIGKILL)

    if tear:
        tear_charge()
    run.attempt(at_release=at_release)


def tear_charge():
    """Die with a charge half on disk: written to the file, but not committed."""
    charge = Account.charge

    @contextmanager
    def dying(path, *, write):
        with transaction(path, write=write) as db:
            db.execute("PRAGMA cache_size = 1")
            yield db
            if write and path.suffix == ".ledger":
                db.execute("CREATE TABLE padding AS SELECT randomblob(200000)")
                os.kill(os.getpid(), signal.SIGKILL)

    def charge_once_more(*arguments, **options):
        answer = charge(*arguments, **options)
        database.transaction = dying
        return answer

    Account.charge = charge_once_more


@pytest.mark.slow
@pytest.mark.parametrize("tear", [False, True], ids=["after a charge", "during a charge"])
def test_a_killed_process(run, tear):
    ours, theirs = PROCESSES.Pipe(duplex=False)
    (process := PROCESSES.Process(target=die_in_a_run, args=(run, theirs, tear))).start()
    process.join()
    while ours.poll():
        run.released |= ours.recv()
    assert process.exitcode == -signal.SIGKILL and run.released
    assert bool(list(run.folder.rglob("*.ledger-journal"))) == tear
    run.finish()


@pytest.fixture(scope="module")
def spent(config, tmp_path_factory):
    """Give each method's run that has spent everything, and stopped just before its release."""

    @cache
    def spend(method):
        run = Run(config, tmp_path_factory.mktemp(method), method)
        with pytest.MonkeyPatch.context() as patch:  # So that a student is trained.
            believe_votes(patch)
            assert run.attempt() == 0
        shutil.rmtree(run.output / "release")
        return run.snapshot(tmp_path_factory.mktemp("kept") / "run")

    return spend


@pytest.fixture
def unpublished(spent, method):
    return spent(method)()


def test_a_damaged_checkpoint_costs_no_privacy(unpublished, method, capsys):
    (checkpoint,) = unpublished.output.glob("private/checkpoints/*")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    charged, status = unpublished.charged(), unpublished.attempt()
    assert status == 0 if method == "pate" else "checkpoint" in capsys.readouterr().err
    if method == "federated":
        checkpoint.unlink()
        assert unpublished.attempt() == 0
    assert unpublished.charged() == charged


@pytest.mark.parametrize("harm", ["cut", "outdated"])
def test_a_ledger_that_knows_too_little_is_refused(unpublished, method, harm, capsys):
    name = "study.pooled.ledger" if method == "dpsgd" else "sitea.ledger"
    (path,) = unpublished.folder.rglob(name)
    if harm == "cut":
        path.write_bytes(path.read_bytes()[:-2000])
    else:
        with transaction(path, write=True) as db:
            db.execute("DELETE FROM charges")
    if method == "federated":
        shutil.rmtree(unpublished.output / "private/checkpoints")
    assert unpublished.attempt() == 2 and name in capsys.readouterr().err


def test_a_second_run_in_one_folder_is_refused(run, capsys):
    with RunFolder(run.output).locked():
        assert run.attempt() == 2 and not run.released
    assert str(run.output) in capsys.readouterr().err
    run.finish()
