"""Runs the whole study of docs/hospitals.md, with its configs and commands as they are written."""

import json
import re
import shlex
import time
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

from medpriv.privacy.account import LedgerBinding
from medpriv.protocol.roster import Roster
from medpriv.site.inbox import Inbox, State
from medpriv.site.watching import Watcher
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from tests.helpers import ROOT, medpriv, read_rows, read_statement, write_rows

NAMES = {"SiteA": "North", "SiteB": "South", "SiteC": "West"}


def section(title):
    text = (ROOT / "docs/hospitals.md").read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]
    config, script = (re.search(f"```{kind}\n(.*?)```", text, re.S)[1] for kind in ("yaml", "sh"))
    return config, script.splitlines()


def run_line(line, capsys):
    """A shell that knows only what the page uses, and so spares each command PyTorch's start."""
    line, _, target = line.partition(" > ")
    capsys.readouterr()
    assert medpriv(*shlex.split(line)[1:]) == 0, capsys.readouterr().err
    shown = capsys.readouterr()
    if target:
        Path(target).write_text(shown.out)
    return shown.err


def desk(config):
    """Return a turn of the desk's work, under an operator who approves everything."""
    inbox = Inbox(config)
    watcher = Watcher(inbox, lambda item: inbox.decide(item, True, "A"))

    def turn():
        watcher.work(is_unattended=False)
        assert not watcher.faults

    return turn


def test_a_newcomer_gets_from_keys_to_a_validated_model(backbone, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (study, (study_keys, *commands)), (site, (site_keys, _)) = map(
        section, ("The coordinator", "The operator")
    )
    spec = PhantomSpec(sites=3, patients_per_site=2, public=2, test=0, size=24, validation=3)
    rows = [row | {"site": NAMES[row["site"]]} for row in read_rows(write_phantoms(spec, tmp_path))]
    write_rows(Path("public.csv"), [row for row in rows if row["split"] == "public"])
    # A tiny backbone stands in for the one that would be downloaded.
    Path("study.yaml").write_text(f"{study}model: {{backbone: {{name: {backbone}}}}}\n")
    Path("shared").mkdir()
    run_line(study_keys, capsys)
    for name in NAMES.values():
        Path(name).mkdir()
        with chdir(name):
            own = f"{site.replace('North', name)}  backbones: [{backbone}]\nworkers: 1\n"
            Path("site.yaml").write_text(own)
            Path("shared").symlink_to("../shared")
            cases = [row for row in rows if row["site"] == name and row["split"] != "public"]
            write_rows(Path("cases.csv"), cases)
            run_line(site_keys, capsys)
    places = [Path(), *map(Path, NAMES.values())]
    for place in places:
        (place / "roster.yaml").write_text("".join((p / "line.txt").read_text() for p in places))
    with chdir("North"):
        assert Roster.load(Path("roster.yaml")).digest()[:32] in run_line(site_keys, capsys)
    turns = [desk(place / "site.yaml") for place in places[1:]]
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: [turn() for turn in turns])
    monkeypatch.setattr("medpriv.protocol.mailbox.time", clock)
    for line in commands:
        run_line(line, capsys)
    for history in LedgerBinding(Path("North/site.ledger")).with_listed().histories():
        assert (history.spent.epsilon, len(history.entries)) == (8, 1)
    assert [each.state for each in Inbox(Path("North/site.yaml")).items()] == [State.ANSWERED] * 2
    for run in ("runs/a", "runs/a-scores"):
        statement = read_statement(Path(run))
        assert (statement["trust"], statement["epsilon"]) == ("secure_sum", 8)
    assert json.loads(Path("runs/a-scores/release/validation.json").read_text())["patients"] == 3
    assert Path("North/private/site.keys").stat().st_mode & 0o077 == 0
