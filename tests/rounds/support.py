"""Sites and coordinators for tests: in this process, and by files in the current folder."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import yaml
from pydantic import RootModel

from medpriv.models.weights import tensors_sha256
from medpriv.privacy.account import Account, LedgerBinding
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.register import Register
from medpriv.protocol.roster import COORDINATOR, Party
from medpriv.protocol.signatures import sign_request
from medpriv.protocol.wire import SIGNED, pack, unpack
from medpriv.rounds.messages import Answer, Question
from medpriv.rounds.method import find_method, methods
from medpriv.rounds.plan import Plan
from medpriv.site.config import Policy, SiteConfig
from medpriv.site.data import SiteData
from medpriv.site.service import SiteService
from medpriv.site.site import Site
from medpriv.volumes.manifest import read_manifest
from medpriv.volumes.scans import Task
from tests.helpers import medpriv

TASK = Task(channels=("t1", "flair"), classes=("lesion",))
TERMS = {"study": "s", "task": TASK, "epsilon": 8, "delta": 1e-5, "trust": "site"}
TRUSTS = ["site", "secure_sum", "aggregator"]
REQUEST = Path("run/request.medpriv")
STAGED = {"plugins": f"[{json.dumps(str(Path(__file__).with_name('staged')))}]", "method": "staged"}


@dataclass(frozen=True)
class Hospital:
    """A site in this process, which starts afresh for each question."""

    data: SiteData

    @classmethod
    def of(cls, folder, cohort, name="SiteB", **more):
        patients = read_manifest(cohort).sites()[name]
        return cls(SiteData(name, patients, folder, folder / "cache", **more))

    def with_patients(self, folder, **changes):
        """Return another site, with a ledger of its own."""
        own = {"patients": self.data.patients | changes, "folder": folder}
        return Hospital(replace(self.data, **own, cache=folder / "cache"))

    @property
    def ledger(self):
        return LedgerBinding(self.data.folder / "site.ledger", register=Register(self.data.folder))

    @property
    def runs(self):
        return self.ledger.open().runs()

    def respond(self, content):
        policy = Policy(methods=list(methods()), max_epsilon=50, raw_sums=True)
        return Site(policy, lambda _: (self.data, self.ledger)).respond(content)

    def sums(self, method, request, setup=None, number=1, **sent):
        named = "" if request.says_all else tensors_sha256(setup or {})
        question = Question(find_method(method), request, number, setup or {}, named, sent)
        stage = Plan(request).rounds[number - 1].stage
        return Answer.read(unpack(self.respond(question.pack())), question, stage)[1]


@pytest.fixture
def forgotten_plugins():
    yield
    methods.cache_clear()


def resigned(content, change, sites=("SiteA",)):
    hub = Party.load(COORDINATOR, Path("coordinator.keys"), Path("roster.yaml"))
    return sign_request(hub, altered(content, lambda body, _: change(body)), sites)


def words(settings):
    return [word for key, value in settings.items() for word in (f"--{key}", value)]


def coordinate(*more):
    return medpriv("coordinate", "--config", "coordinator.yaml", *more)


def site(name, *more, request=REQUEST):
    answer = ["--output", f"answers/{name}.medpriv"]
    return medpriv("site", request, "--config", f"sites/{name}/site.yaml", *answer, *more)


def play(*names, more=()):
    assert [site(name) for name in names] == [0] * len(names)
    assert coordinate("--answers", "answers", *more) == 0


def finish_by_files(*names):
    """Pass files until there is a release. Return the number of exchanges."""
    assert coordinate() == 0
    for count in range(100):
        if Path("run/release").exists():
            return count
        assert [site(name) for name in names] == [0] * len(names)
        assert coordinate("--answers", "answers") == 0
    raise AssertionError("The plan does not end.")


def service(name, **changes):
    config = SiteConfig.load(Path(f"sites/{name}/site.yaml"))
    return SiteService(config.model_copy(update=changes))


def configure(name, policy=None, **changes):
    path = Path(f"sites/{name}/site.yaml")
    config = yaml.safe_load(path.read_text()) | changes
    path.write_text(yaml.safe_dump(config | {"policy": config["policy"] | (policy or {})}))


def spent(name):
    path = Path(f"sites/{name}/site.ledger")
    return Ledger(path).runs() if path.exists() else []


def charged(runs):
    """Return the number of noisy sums in each run."""
    return [sum(event.count for event in run.events) for run in runs]


def unsigned(content):
    return content.split(b"\n", 2)[2] if content.startswith(SIGNED) else content


def altered(content, change):
    message = unpack(unsigned(content))
    change(message.body, message.tensors)
    return pack(message.kind, RootModel(message.body), message.tensors)


def kill(command, *given, charges=None):
    """Run a command in a process that dies after so many charges, or else before its release."""
    if child := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 137
        return
    try:
        charge, left = Account.charge, iter(range(charges - 1 if charges else 10**6))

        def dying(*arguments, **options):
            result = charge(*arguments, **options)
            return os._exit(137) if next(left, None) is None else result

        Account.charge = dying
        pytest.MonkeyPatch().setattr("medpriv.study.run.rename_durably", lambda *_: os._exit(137))
        command(*given)
    finally:
        os._exit(1)
