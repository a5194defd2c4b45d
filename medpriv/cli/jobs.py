"""Running a job that spends privacy, and telling the user what it will cost and did cost."""

from medpriv.cli.terminal import progress_bars, say, show_table
from medpriv.privacy.statement import plain_sentence
from medpriv.report.page import SCORE_NAMES
from medpriv.study.method import Preview
from medpriv.study.release import Summary
from medpriv.study.run import Job, preview_job, run_job


def execute(job: Job, *, dry_run: bool) -> None:
    with progress_bars() as progress:
        if dry_run:
            _show_preview(preview_job(job, progress))
            say("Dry run: nothing was trained or spent.", "bold")
            return
        summary = run_job(job, progress, _show_preview)
    _show_summary(summary)


def _show_preview(preview: Preview) -> None:
    say("\nStages", "bold")
    for number, stage in enumerate(preview.stages, 1):
        say(f"  {number}. {stage}")
    show_table(preview.sites)
    for note in preview.notes:
        say(note)
    say()


def _show_summary(summary: Summary) -> None:
    folder = summary.folder
    say(plain_sentence(summary.statement), "green" if summary.statement["private"] else "bold red")
    say(f"What that does not cover: {folder.release / 'report.html'}\n")
    if missing := summary.statement.get("missing_sites"):
        say(f"The study went on without: {', '.join(missing)}", "yellow")
    for name, dice in summary.public_scores.items():
        say(f"{SCORE_NAMES[name]}: Dice {dice:.3f}")
    if summary.has_private_scores:
        say(f"Scores are private (data.test_is_public is off): {folder.private / 'scores.json'}")
    say(f"Release: {folder.release}")
    say(f"Never share: {folder.private}")
    if (model := folder.release / "model").exists():
        say(f"Next: medpriv label --model {model} --input SCANS --output MASKS")
