import re

from medpriv.report.wording import best_guess_percent
from tests.helpers import read_rows, train, write_rows


def test_the_report_is_offline_and_escapes_users_text(cohort, config, tmp_path):
    rows = [row | {"site": f"<script>$\\x${row['site']}"} for row in read_rows(cohort)]
    assert train(config, tmp_path, "--data.cases", write_rows(tmp_path / "cases.csv", rows)) == 0
    page = (tmp_path / "release/report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page and "Mean Dice" not in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 3


def test_the_best_guess_is_that_of_randomised_response():
    assert best_guess_percent(1, 0) == "73.11%"
