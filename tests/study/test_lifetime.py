"""Lifetime caps and names of sites, through the command line."""

import re
from functools import partial
from pathlib import Path
from urllib.parse import quote

import pytest
import yaml

from medpriv.models.loading import load_model
from medpriv.support.names import file_name
from medpriv.volumes.manifest import read_manifest
from tests.helpers import (
    DPSGD,
    UNSAMPLED,
    independent_epsilon,
    medpriv,
    read_rows,
    read_statement,
    train,
    write_rows,
)

METHODS = {
    "pate": (),
    "pooled": DPSGD,
    "per_site": (*DPSGD, "--dpsgd.per_site"),
    "federated": ("--method", "federated", *UNSAMPLED),
}


@pytest.fixture
def run(config, cohort, tmp_path, monkeypatch):
    """Spend epsilon 8 on the sites in ``names``, under the names given there."""
    monkeypatch.chdir(tmp_path)

    def spend(output, names, *more, cap=None):
        rows = [
            row for row in read_rows(cohort) if row["split"] == "public" or row["site"] in names
        ]
        rows = [row | {"site": names.get(row["site"], row["site"])} for row in rows]
        cases = write_rows(Path(f"{output}.csv"), [row for row in rows if row["split"] != "test"])
        limit = ["--privacy.lifetime_epsilon", cap] if cap else []
        return train(config, output, "--data.cases", cases, "--privacy.ledgers", "l", *limit, *more)

    return spend


def stated(output):
    return read_statement(Path(output))["epsilon"]


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_spending_and_cap_follow_patients_to_sites_with_long_new_names(run, method, refused):
    """Two runs at epsilon 8 cost about 12.6 together, and three about 16.3."""
    assert run("first", {"SiteA": "Ж" * 50}, *method, cap=14) == 0
    assert run("renamed", {"SiteA": "医" * 30}, *method, cap=14) == 0
    assert (stated("first"), stated("renamed")) == (8, 14)
    assert not re.search("[0-9a-f]{32}", str(read_statement(Path("renamed"))["sites"]))
    load_model(Path("renamed/release/model"))
    for more, cap in (((), 14), ((), None), ((), 99), (("--dry-run",), 14)):
        over = partial(run, cap=cap)
        assert "14" in refused(over, "over", {"SiteA": "Third", "SiteB": "Third"}, *method, *more)


def test_other_patients_pay_nothing_and_merged_sites_state_the_larger_spending(run):
    assert run("a", {"SiteA": "A"}, *DPSGD) == run("b", {"SiteB": "B"}, *DPSGD) == 0
    assert run("merged", {"SiteA": "Both", "SiteB": "Both"}, *DPSGD) == 0
    assert [stated(output) for output in ("a", "b", "merged")] == [8, 8, 16]


def test_a_later_vote_counts_what_its_patients_spent_under_another_name(run, cohort, refused):
    assert run("study", {"SiteA": "A"}, cap=14) == run("other", {"SiteA": "B"}, *DPSGD) == 0
    vote = ["vote", "--run", "study", "--input", cohort.parent / "images/public", "--output"]
    assert "a.ledger" in refused(medpriv, *vote, "over", "--epsilon", 6)
    assert medpriv(*vote, "more", "--epsilon", 2) == 0
    (site,) = (statement := read_statement(Path("more")))["sites"].values()
    assert [each["epsilon"] for each in site["runs"]] == [8, 8, 2]
    assert independent_epsilon(site["events"], statement["delta"]) <= statement["epsilon"] == 14


def test_a_site_that_is_renamed_in_its_own_config_keeps_its_cap(config, cohort, run, capsys):
    rows = read_rows(cohort)
    public = write_rows(Path("public.csv"), [row for row in rows if row["split"] == "public"])
    for name, status in (("North", 0), ("Northern", 2)):
        own = [row | {"site": name} for row in rows if row["site"] == "SiteA"]
        site = {"name": name, "cases": str(write_rows(Path(f"{name}.csv"), own)), "workers": 1}
        site |= {"ledger": f"{name}.ledger", "folder": f"{name}_private"}
        site |= {"lifetime_epsilon": 8, "lifetime_delta": 1e-4, "policy": {"unsigned": True}}
        Path("site.yaml").write_text(yaml.safe_dump(site))
        study = ["--data.cases", public, "--sites", f"{{{name}: 3}}", "--output", name]
        assert medpriv("coordinate", "--config", config, *study) == 0
        assert medpriv("site", f"{name}/request.medpriv", "--config", "site.yaml") == status
    assert "North.ledger" in capsys.readouterr().err


def test_only_names_that_do_not_fit_are_shortened():
    for site in ("a" * 240, "ж" * 40, "St Mary"):
        assert file_name(site) == quote(site.lower())
    assert file_name("a" * 247, ".medpriv") == "a" * 247
    names = {file_name(site) for site in ("a" * 241, "a" * 242, "ж" * 50, "Ж" * 50, "ж" * 51)}
    assert len(names) == 4 and all(len(name) < 100 and "." not in name for name in names)


@pytest.mark.parametrize("gap", ["\t", "\n", "\r\n", " \t ", "\x0b", "\x85", "\xa0"])
def test_a_tab_or_line_break_in_a_cell_is_a_space(cohort, tmp_path, gap):
    row = next(row for row in read_rows(cohort) if row["split"] == "train")
    rows = [row | {"patient": f"P{each}5", "site": f"St{each}Mary"} for each in (gap, " ")]
    sites = read_manifest(write_rows(tmp_path / "cases.csv", rows)).sites()
    assert {site: list(patients) for site, patients in sites.items()} == {"St Mary": ["P 5"]}
