"""Runs the whole study of docs/hospitals.md, with its configs and commands as they are written."""

import json
import re
import shlex
import shutil
from pathlib import Path

from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.ledger import Ledger
from medpriv.protocol.roster import Roster
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from tests.helpers import ROOT, medpriv, read_rows, read_statement, write_rows

NAMES = {"SiteA": "North", "SiteB": "South", "SiteC": "West"}


def run_line(line, capsys):
    """A shell that knows only what the page uses, and so spares each command PyTorch's start."""
    if loop := re.fullmatch(r"for (\w+) in (.*); do (.*); done", line):
        return "".join(run_line(loop[3].replace(f"${loop[1]}", v), capsys) for v in loop[2].split())
    line, _, target = line.partition(" >> ")
    program, *words = shlex.split(line, comments=True)
    if program == "cp":
        shutil.copy(*words)
        return ""
    assert program == "medpriv" and medpriv(*words) == 0, capsys.readouterr().err
    shown = capsys.readouterr()
    if target:
        with Path(target).open("a") as stream:
            stream.write(shown.out)
    return shown.out + shown.err


def test_a_newcomer_gets_from_keys_to_a_validated_model(backbone, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/hospitals.md").read_text().split("\n## ")[1]
    site, study = re.findall("```yaml\n(.*?)```", page, re.S)
    spec = PhantomSpec(sites=3, patients_per_site=2, public=2, test=0, size=24, validation=3)
    rows = [row | {"site": NAMES[row["site"]]} for row in read_rows(write_phantoms(spec, tmp_path))]
    write_rows(Path("public.csv"), [row for row in rows if row["split"] == "public"])
    Path("study.yaml").write_text(study)
    shutil.copytree(backbone, "dinov2-small")
    for name in NAMES.values():
        shutil.copytree(backbone, (home := Path(name.lower())) / "dinov2-small")
        (home / "site.yaml").write_text(site.replace("North", name))
        write_rows(
            home / "cases.csv", [r for r in rows if r["site"] == name and r["split"] != "public"]
        )
    lines = "".join(re.findall("```sh\n(.*?)```", page, re.S)).splitlines()
    shown = "".join(run_line(line, capsys) for line in lines)
    fingerprint = Roster.load(Path("roster.yaml")).digest()[:32]
    assert fingerprint in shown and "Warning" not in shown
    for history in LedgerBinding(Path("north/site.ledger")).with_listed().histories():
        assert (history.spent.epsilon, len(history.entries)) == (4, 1)
    assert len(Ledger(Path("north/site.ledger")).runs()) == 2
    for run in ("runs/a", "runs/a-scores"):
        statement = read_statement(Path(run))
        assert (statement["trust"], statement["epsilon"]) == ("secure_sum", 4)
    assert json.loads(Path("runs/a-scores/release/validation.json").read_text())["patients"] == 3
    assert Path("north/private/site.keys").stat().st_mode & 0o077 == 0
