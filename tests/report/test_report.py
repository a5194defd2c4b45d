import hashlib
import json
import re
from dataclasses import asdict

import pytest
from markupsafe import escape
from scipy import stats

from medpriv import __version__
from medpriv.privacy.events import Event
from medpriv.privacy.site_statement import SiteStatement
from medpriv.privacy.statement import Statement
from medpriv.report.page import render_report
from medpriv.report.wording import percent
from medpriv.rounds.method import find_method
from tests.helpers import UNSAMPLED, train


def test_the_report_is_offline_and_escapes_users_text():
    name = "<script>$\\x$"
    sites = {name: site(), "b": site(events=[asdict(Event(1, 3))], bytes_sent=1234, rounds=2)}
    page = render_report(statement(sites, missing_sites=(name,)), {}, {name: b"picture"})
    assert "<script>" not in page and "&lt;script&gt;" in page and "Mean Dice" not in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 2
    assert "1,234" in page


def test_a_report_without_privacy_says_so():
    page = render_report(Statement.without_privacy({"a": 3}), {}, {})
    assert "NOT PRIVATE" in page and "Epsilon" not in page and "%<" not in page


def site(epsilon=8, **changes):
    events = [{"sampling_rate": 1.0, "noise_multiplier": 1.905, "count": 10}]
    own = {"patients": 9, "private": True, "epsilon": epsilon, "delta": 1e-5, "accounting": "pld"}
    return SiteStatement.from_json(own | {"events": events} | changes)


def statement(sites, **changes):
    return Statement(sites, method="dpsgd", **changes)


def words(sites, **changes):
    body = render_report(statement(sites, **changes), {}, {}).split("</style>")[1]
    return " ".join(re.sub("<[^>]*>", " ", body).split())


def chances(page):
    return re.findall(r"[\d.]+\.\d+%", page)


def test_the_report_gives_the_chances_of_a_gaussian_mechanism():
    mu = 10**0.5 / 1.905
    exact = [percent(stats.norm.cdf(patients * mu / 2)) for patients in (1, 2)]
    assert chances(words({"a": site(), "b": site()}, one_machine=True)) == exact


def test_under_a_filter_the_chances_follow_from_the_budget():
    assert chances(words({"a": site(5000, accounting="gdp_filter")})) == ["99.9999%"] * 2


def test_a_run_that_stopped_early_is_counted_whole_and_marked():
    whole, early = site(), site(events=[], planned=site().to_json()["events"])
    pages = [words({"local": own}) for own in (whole, early)]
    assert chances(pages[0]) == chances(pages[1])
    assert ["stopped" in page for page in pages] == [False, True]


def test_a_callbacks_report_speaks_of_no_study():
    page = words({"local": site()})
    assert " 9 8 1e-05 1 " in page and not re.search("study|per site|Bytes sent|exposed site", page)
    assert "study" in words({"local": site()}, one_machine=True)


@pytest.mark.parametrize(
    ("chance", "text"),
    [(0.5, "50.0%"), (0.79601, "79.7%"), (0.99966, "99.97%"), (1 - 1e-9, "over 99.9999%")],
)
def test_chances_are_rounded_up_but_never_to_certainty(chance, text):
    assert percent(chance) == text


def test_a_study_gives_a_report_that_can_be_signed_and_matched_with_its_files(config, tmp_path):
    about = ["--study.name", "A: <b>", "--study.purpose", "NamedSegments", "--data.test_is_public"]
    assert train(config, tmp_path, *about, "--method", "federated", *UNSAMPLED) == 0
    page = (tmp_path / "release/report.html").read_text()
    for name in ("privacy.json", "model/weights.safetensors", "model/model.json"):
        assert hashlib.sha256((tmp_path / "release" / name).read_bytes()).hexdigest() in page
    dice = json.loads((tmp_path / "private/scores.json").read_text())["test"]["dice"]
    sent = str(escape(find_method("federated").sent))
    for text in ("A: &lt;b&gt;", "NamedSegments", __version__, sent, f">{dice:.3f}<", "Signature"):
        assert text in page
    assert re.search(r"\d{4}-\d\d-\d\d", page) and "phantom0000" not in page
