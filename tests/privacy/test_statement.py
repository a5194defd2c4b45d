import json
import math
import shutil
import subprocess
import sys
from dataclasses import FrozenInstanceError, fields, replace

import pytest

from medpriv.privacy.account import Account, LedgerBinding
from medpriv.privacy.site_statement import SiteStatement
from medpriv.privacy.statement import Statement
from tests.helpers import ROOT

FIXTURES = ROOT / "tests/fixtures/format1"
STORED = json.loads((FIXTURES / "release/privacy.json").read_text())
SITE = STORED["sites"]["SiteA"]
(EVENT,) = SITE["events"]


def test_a_stored_statement_is_written_again_as_it_was():
    statement = Statement(
        {"SiteA": SiteStatement.from_json(SITE)},
        method="pate",
        one_machine=True,
        codec=(STORED["codec"]["kind"], STORED["codec"]["sha256"]),
        voted_on=tuple(STORED["voted_on"]),
    )
    written = statement.to_json()
    assert {key: written[key] for key in STORED} | {"limits": STORED["limits"]} == STORED
    apart = replace(statement, one_machine=False, missing_sites=(), insecure_noise=True).to_json()
    assert len(apart["limits"]) == len(written["limits"]) + 1
    assert apart["missing_sites"] == [] and not apart["private"]


def test_a_statement_cannot_be_changed():
    sites = {"SiteA": (site := SiteStatement.from_json(SITE))}
    statement = Statement(sites)
    before = json.dumps(statement.to_json())
    for part in (statement, site, site.runs[0], site.runs[0].events[0]):
        for field in fields(part):
            with pytest.raises(FrozenInstanceError):
                setattr(part, field.name, None)
    with pytest.raises(TypeError):
        statement.sites["other"] = None
    sites.clear()
    statement.to_json()["sites"]["SiteA"]["events"].clear()
    statement.to_json()["limits"].clear()
    assert json.dumps(statement.to_json()) == before


def test_a_statement_without_privacy_has_no_figures():
    content = Statement.without_privacy({"a": 3}).to_json()
    assert (content["private"], content["epsilon"], content["delta"]) == (False, None, None)
    assert content["sites"] == {"a": {"patients": 3}} and "trust" not in content


@pytest.mark.parametrize("name", ["pure.ledger", "callback.ledger", "site/site.ledger"])
def test_the_statement_of_a_stored_ledger_survives_json(name, tmp_path):
    shutil.copy(FIXTURES / name, tmp_path / "copy")
    binding = LedgerBinding(tmp_path / "copy")
    site = replace(Account(binding, binding.open().runs()[0]).statement(2), bytes_sent=7, rounds=0)
    assert site.events == tuple(event for run in binding.open().runs() for event in run.events)
    assert {SiteStatement.from_json(json.loads(json.dumps(site.to_json())))} == {site}


@pytest.mark.parametrize(
    "change",
    [
        *({"epsilon": value} for value in (-1, math.nan, math.inf, "8", True, None, 10**400)),
        *({"patients": value} for value in (0, 2.5, True)),
        *({"runs": value} for value in ([], [{}, {}], [1, 2], "ab", None, [SITE])),
        *({"events": [EVENT | {"count": value}]} for value in (0, 1.5, True, 10**9 + 1)),
        *({"events": [EVENT | {"noise_multiplier": value}]} for value in (0, math.inf, "1")),
        {"events": [EVENT | {"sampling_rate": 2}]},
        {"events": [{"noise_multiplier": 1, "count": 1}]},
        {"private": 1},
        {"purpose": 1},
        {"accounting": ["pld"]},
        {"planned": "<b>"},
        {"order": math.nan},
        {"order": {}},
        {"rounds": "2"},
    ],
)
def test_a_malformed_statement_is_refused(change):
    with pytest.raises(ValueError):
        SiteStatement.from_json(SITE | change)


@pytest.mark.parametrize("content", [None, [], "text", {}, {"patients": 3}])
def test_what_is_no_statement_is_refused(content):
    with pytest.raises(ValueError):
        SiteStatement.from_json(content)


def test_a_pure_ledger_opens_without_torch_or_the_sampler(tmp_path):
    shutil.copy(FIXTURES / "pure.ledger", tmp_path / "copy")
    script = (
        "import sys, pathlib; from medpriv.privacy.ledger import Ledger; "
        "assert Ledger(pathlib.Path(sys.argv[1])).runs()[0].budget.accounting == 'pure'; "
        "assert not {'torch', 'medpriv.sampling'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "copy"], check=True, cwd=ROOT)
