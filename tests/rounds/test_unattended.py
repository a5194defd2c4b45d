"""A cascade among five processes, each with its own folder, while all that can go wrong does."""

import multiprocessing
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import dp_accounting
import pytest
from dp_accounting.pld import PLDAccountant

from medpriv import load_model
from medpriv.methods.cascade.coordinator import Cascade
from medpriv.privacy.account import Account
from medpriv.privacy.secure_sum import Share
from medpriv.protocol import mailbox
from medpriv.rounds.site import SiteRun
from medpriv.site import inbox, watching
from tests.helpers import medpriv, read_statement
from tests.methods.cascade.support import phantoms, settings
from tests.rounds.support import charged, configure, spent

A, B, C, D = SITES = ["SiteA", "SiteB", "SiteC", "SiteD"]
HUB, ROUNDS, LEAVES = "hub", 24, 13
#: Each party is killed just after this call of this function.
DEATHS = {
    A: (Account, "charge", 3),  # It has paid, but has not replied.
    B: (SiteRun, "_draw", 9),  # It has not yet paid.
    C: (inbox, "write_atomically", 16),  # It has replied, but has not tidied up.
    D: (Account, "charge", 1),
    HUB: (Cascade, "update", 13),  # It has opened the smaller group's first sum, but not saved it.
}


def _after(owner, name, act):
    original = getattr(owner, name)

    def wrapped(*given, **more):
        result = original(*given, **more)
        act(*given)
        return result

    setattr(owner, name, wrapped)


def _live(name, is_first):
    """Run a party's command. Only in its first life does a site's operator say yes."""
    os.environ["MEDPRIV_HOME"] += f"/{name}"
    sys.stdout = sys.stderr = Path(f"{name}.log").open("a", buffering=1)  # noqa: SIM115
    mailbox.POLL_SECONDS = watching.POLL_SECONDS = 0.1
    if is_first:
        (*where, last), calls = DEATHS[name], count(1)
        _after(*where, lambda *_: next(calls) == last and signal.raise_signal(signal.SIGKILL))
    if name != HUB:
        _after(Share, "masked", lambda share, _: print("Masked", share.label))
        config = ["--config", f"sites/{name}/site.yaml"]
        sys.exit(medpriv("site", name, *config, "--watch", *["--yes"] * is_first))
    # A day passes when the test says so. So no slow machine loses a site.
    mailbox.time = SimpleNamespace(
        sleep=time.sleep, monotonic=lambda: time.monotonic() + 10**5 * Path("later").exists()
    )
    sys.exit(medpriv("coordinate", "--config", "coordinator.yaml", "--answers", HUB, "--watch"))


def _start(name, is_first):
    process = multiprocessing.get_context("fork").Process(target=_live, args=(name, is_first))
    process.start()
    return process


class Courier:
    """Copies each new file in place, late, often cut short at first, and sometimes twice.

    It never deletes, so every old request and answer stays in the way.
    """

    def __init__(self):
        self._random, self._seen, self._due = random.Random(0), set(), []
        self.done = Counter()

    def collect(self, source, pattern, targets):
        for path in sorted(Path(source).glob(pattern)):
            with suppress(FileNotFoundError):
                if (content := path.read_bytes()) not in self._seen:
                    self._seen.add(content)
                    for target in targets:
                        self._send(Path(target, path.name), content)

    def _send(self, path, content):
        chance, at = self._random.random, time.monotonic()
        if chance() < 0.5:
            self._due.append((at, "cut short", path, content[: int(chance() * len(content))]))
        self._due.append((at + 0.15 + 0.2 * chance(), "late", path, content))
        if chance() < 0.3:
            copy = path.with_stem(f"{path.stem} (conflicted copy)")
            self._due.append((at + 3 * chance(), "doubled", copy, content))

    def deliver(self):
        self._due.sort(key=lambda each: each[0])
        while self._due and self._due[0][0] <= time.monotonic():
            _, how, path, content = self._due.pop(0)
            path.write_bytes(content)
            self.done[how] += 1


def _logs():
    return "\n".join(f"{path}:\n{path.read_text()[-1500:]}" for path in Path().glob("*.log"))


def _play():
    """Return how often each party was killed, and what the courier did."""
    for name in DEATHS:
        Path(name).mkdir()
        Path(f"{name}.log").touch()
    alive, courier, killed = {name: _start(name, True) for name in DEATHS}, Courier(), Counter()
    give_up = time.monotonic() + 600
    try:
        while alive[HUB].exitcode != 0:
            assert time.monotonic() < give_up, _logs()
            for name, process in [*alive.items()]:
                if process.exitcode:
                    assert process.exitcode == -signal.SIGKILL, _logs()
                    alive[name] = _start(name, False)
                    killed[name] += 1
            courier.collect(HUB, "request-*", SITES)
            if D in alive and any(Path(HUB).glob(f"request-*-{LEAVES:03}.medpriv")):
                alive[D].kill()
                alive.pop(D).join()
            for name in SITES:
                courier.collect(name, "reply-*", [HUB])
            courier.deliver()
            if f"Round {LEAVES} of {ROUNDS} waits for: {D}\n" in Path(f"{HUB}.log").read_text():
                Path("later").touch()
            time.sleep(0.03)
        for name in (A, B, C):
            os.kill(alive[name].pid, signal.SIGINT)
            alive[name].join(60)
            assert alive[name].exitcode == 130, _logs()
    finally:
        for process in alive.values():
            process.kill()
    return killed, courier.done


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It forks.")
def test_a_cascade_finishes_through_watched_folders(apart, backbone, tmp_path, monkeypatch):
    # Unless it believes these few patients, its later stages are idle.
    monkeypatch.setattr(Cascade, "_is_taught", lambda _, state: "taught" in state)
    cases = phantoms(tmp_path, sites=4, patients_per_site=2, test=1)
    own = {"data.cases": cases, "privacy.trust": "secure_sum", "privacy.epsilon": 8}
    apart(**settings(backbone, **own))
    for name in SITES:
        configure(name, {"min_sites": None})
    killed, done = _play()

    assert killed == dict.fromkeys(DEATHS, 1) and len(done) == 3 and min(done.values()) > 20
    assert load_model(Path("run/release/model")).spec.features
    stated = read_statement(Path("run"))
    took_part = {
        number: (span["sites"], span["opened"])
        for span in stated["participation"]
        for number in range(span["first"], span["last"] + 1)
    }
    assert stated["private"] and stated["lost_sites"] == {D: LEAVES}
    assert took_part == {
        n: (SITES if n < LEAVES else [A, B, C], n != LEAVES) for n in range(1, ROUNDS + 1)
    }
    for name, rounds in zip(SITES, [ROUNDS] * 3 + [LEAVES - 1], strict=True):
        assert charged(spent(name)) == [rounds] == [stated["sites"][name]["rounds"]]
        accountant, events = PLDAccountant(), stated["sites"][name]["events"]
        for event in events:
            assert event["sampling_rate"] == 1
            noise = dp_accounting.GaussianDpEvent(event["noise_multiplier"])
            accountant.compose(noise, event["count"])
        assert sum(event["count"] for event in events) == ROUNDS
        assert 7.8 < accountant.get_epsilon(stated["delta"]) <= stated["epsilon"] == 8
        lines = Path(f"{name}.log").read_text().splitlines()
        masks = [line for line in lines if line.startswith("Masked")]
        assert len(masks) == len(set(masks)) == rounds
