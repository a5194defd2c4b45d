import gc
import os
import random
import shutil
import signal
import socket
import sqlite3
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from hypothesis import settings
from lightning.fabric.utilities import registry

from medpriv.dpsgd import seeding
from medpriv.report import page as report
from medpriv.study.config_file import load_config
from medpriv.study.split import split_study
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from tests.helpers import TINY_STUDY, believe_votes, own_home, train, write_backbone
from tests.methods.cascade import brief  # noqa: F401

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# pytest rewrites each assert to name its own code. From a module that holds one, the search for
# generators would go on through every collected test, which takes seconds a fit.
seeding._LIBRARIES.update(("pytest", "_pytest"))
# Each Trainer would read the entry points of every installed package.
registry.entry_points = cache(registry.entry_points)
_draw_chart, _charts = report._noise_chart, {}


def _chart_drawn_once(sites):
    if (key := repr([(name, site.events) for name, site in sites.items()])) not in _charts:
        _charts[key] = _draw_chart(sites)
    return _charts[key]


report._noise_chart = _chart_drawn_once


class _Unflushed(sqlite3.Connection):
    def execute(self, sql, *values):
        return super().execute(sql.replace("synchronous = EXTRA", "synchronous = OFF"), *values)


def pytest_collection_finish():
    """Spare the garbage collector its walks through the millions of objects imported so far."""
    gc.freeze()


def pytest_sessionfinish():
    """The same for the collections at exit."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    os.environ["MEDPRIV_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def home_of_shared_fixtures(tmp_path_factory):
    """A shared fixture that spends should also use ``own_home``, or their order would matter."""
    os.environ["MEDPRIV_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def unflushed(request, monkeypatch):
    """Flushing takes a third of a tiny study's time. It matters only if the power fails."""
    if request.path.parent.name != "privacy":
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=_Unflushed))


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Each test's patients have spent nothing."""
    monkeypatch.setenv("MEDPRIV_HOME", str(folder := tmp_path_factory.mktemp("home")))
    return folder


@pytest.fixture(autouse=True)
def interruptible():
    """A shell's background job starts with Ctrl-C ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """The manifest of two sites with three patients each. One patient has two scans."""
    spec = PhantomSpec(sites=2, patients_per_site=3, public=2, test=2, size=24)
    return write_phantoms(spec, tmp_path_factory.mktemp("cohort"))


@pytest.fixture(scope="session")
def config(cohort, tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "tiny.yaml"
    path.write_text(yaml.safe_dump(TINY_STUDY | {"data": {"cases": str(cohort)}}))
    return path


@pytest.fixture(scope="session")
def finished(config, tmp_path_factory):
    """A finished PATE run. Do not change it."""
    output = tmp_path_factory.mktemp("finished") / "run"
    with own_home(output.with_name("home")):
        assert train(config, output) == 0
    return output


@pytest.fixture
def refused(home, tmp_path, capsys):
    """Call ``train`` or ``medpriv``, which must refuse and charge nothing. Return the message."""

    def ledgers():
        paths = [*home.rglob("*.ledger"), *tmp_path.rglob("*.ledger")]
        return {path: path.read_bytes() for path in paths}

    def run(command, *words):
        before, releases = ledgers(), set(tmp_path.rglob("release"))
        capsys.readouterr()
        assert command(*words) == 2
        assert ledgers() == before and set(tmp_path.rglob("release")) == releases
        return capsys.readouterr().err

    return run


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """The folder of a tiny backbone. Do not change it."""
    return write_backbone(tmp_path_factory.mktemp("backbones") / "tiny-vit")


@pytest.fixture
def believed_votes(monkeypatch):
    """Have a student learn from a tiny study's votes, although they are all noise."""
    believe_votes(monkeypatch)


@pytest.fixture
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def offline(monkeypatch):
    """Fail a test that reaches for the network, even if the error is swallowed."""
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("This test has no network.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts


@pytest.fixture
def repeatable_keys(monkeypatch):
    """Key the secure generators from a seed, so that a statistical bound never fails by chance."""
    keys = SimpleNamespace(randbits=random.Random(0).getrandbits)
    monkeypatch.setattr("medpriv.privacy.randomness.secrets", keys)
    monkeypatch.setattr("medpriv.methods.pate.deal.secrets", keys)


@pytest.fixture
def real_data():
    if not os.environ.get("MEDPRIV_DATA"):
        pytest.skip("MEDPRIV_DATA is not set")
    return Path(os.environ["MEDPRIV_DATA"])


@pytest.fixture
def apart(config, tmp_path, monkeypatch):
    """Lay the tiny study out as two sites and a coordinator in the current folder."""

    def lay_out(**overrides):
        monkeypatch.chdir(tmp_path)
        return split_study(load_config(config, {"output": "run", **overrides}), tmp_path)

    return lay_out


@pytest.fixture
def page():
    """A browser's tab."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    quiet = "gpu", "quic", "background-networking", "component-update", "sync"
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in quiet)]
        yield playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
