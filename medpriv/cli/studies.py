"""Running a study, and telling the user what it will cost and did cost."""

from medpriv.cli.terminal import progress_bars, say, show_table
from medpriv.report.page import SCORE_NAMES
from medpriv.study.preview import Preview
from medpriv.study.run import Release, preview_setup, run_setup
from medpriv.study.setups import Setup
from medpriv.support.files import read_json


def execute(setup: Setup, *, dry_run: bool) -> None:
    with progress_bars() as progress:
        if dry_run:
            _show_preview(preview_setup(setup, progress))
            say("Dry run: nothing was trained or spent.", "bold")
            return
        release = run_setup(setup, progress, _show_preview)
    _show_release(release)


def _show_preview(preview: Preview) -> None:
    say("\nStages", "bold")
    for number, stage in enumerate(preview.stages, 1):
        say(f"  {number}. {stage}")
    show_table(preview.sites)
    for note in preview.notes:
        say(note)
    say()


def _show_release(release: Release) -> None:
    statement, private = release.guarantee, release.folder.with_name("private")
    say(statement.sentence(), "green" if statement.private else "bold red")
    say(f"What that does not cover: {release.folder / 'report.html'}\n")
    lost = {site: f"{site} (from round {at})" for site, at in statement.lost_sites.items()}
    if absent := lost | {site: site for site in statement.missing_sites or ()}:
        say(f"The study went on without: {', '.join(absent.values())}", "yellow")
    for name, exact in release.class_scores.items():
        say(f"{SCORE_NAMES[name]}: Dice {exact.dice:.3f}")
        for label, own in exact.classes.items():
            say(f"  {label}: {own}")
    for score in release.validation:
        say(f"{score.model}, on {score.patients} validation patients: {score}")
        for label, dice in score.by_class.items() if len(score.classes) > 1 else ():
            say(f"  {label}: Dice {dice:.3f}")
    scores = private / "scores.json"
    if not release.scores and scores.exists() and read_json(scores, version=1):
        say(f"Scores are private (data.test_is_public is off): {scores}")
    say(f"Release: {release.folder}")
    say(f"Never share: {private}")
    if (model := release.folder / "model").exists():
        say(f"Next: medpriv label --model {model} --input SCANS --output MASKS")
