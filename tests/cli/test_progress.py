import io

from rich.console import Console

from medpriv.cli import terminal
from medpriv.support.progress import Pace, ProgressLines


def lines_of(reports):
    """Each report is a time in seconds, a stage, the units done and the units in all."""
    lines, now = [], 0
    progress = ProgressLines(lambda line: lines.append((now, line)), clock=lambda: now)
    for now, *report in reports:  # noqa: B007
        progress(*report)
    return lines


def test_a_long_stage_gets_ever_rarer_lines_with_the_time_left():
    lines = lines_of((2 * done, "Rounds", done, 600) for done in range(601))
    assert [at for at, _ in lines] == [10, 20, 40, 80, 160, 320, 620, 920, 1200]
    assert lines[4][1] == "Rounds: 80/600, about 17 min left"
    assert lines[-1][1] == "Rounds: 600/600"


def test_a_stage_that_comes_again_is_told_only_if_it_is_slow():
    quick = [(round_, "Patients", done, 2) for round_ in range(100) for done in range(3)]
    slow = [(100 + 30 * done, "Patients", done, 2) for done in range(3)]
    told = [line for _, line in lines_of(quick + slow)]
    assert told == ["Patients: 2/2", "Patients: 1/2, about 30 s left", "Patients: 2/2"]


def test_work_from_before_a_resume_does_not_count_for_the_pace():
    assert Pace(done=20, since=0).left(21, 24, now=1500) == "about 1 h 15 min left"
    assert Pace(done=20, since=0).left(20, 24, now=1500) == ""


def test_a_terminal_gets_a_bar_with_the_time_left(monkeypatch):
    screen = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=99)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(terminal, "console", screen)
    with terminal.progress_bars() as progress:
        for done in range(2):
            progress("Scoring", done, 3)
    assert all(part in screen.file.getvalue() for part in ("Scoring", "1/3", " s left"))
