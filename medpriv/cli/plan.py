"""Forecast a study before anyone has a scan: its noise and traffic, and its time, memory and disk
on a typical processor. Nothing is downloaded or spent. Settings are overridden as in
medpriv train.
"""

from argparse import ArgumentParser, Namespace

from medpriv.cli.terminal import say, show_table, working
from medpriv.cli.train import add_config_arguments, read_config
from medpriv.support.errors import MedprivError


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser, dry_run=False)
    add, axes = parser.add_argument, ("X", "Y", "Z")
    add("--sites", help="each site's number of patients, as in '{North: 30, South: 22}'")
    add("--shape", type=int, nargs=3, metavar=axes, help="a scan's voxels; Z counts axial slices")
    add("--spacing", type=float, nargs=3, metavar=axes, help="in mm; by default, spanning a head")
    add("--public", type=int, help="the number of public scans; by default the manifest's, or 10")
    add("--test", type=int, help="the number of scans to score; by default the manifest's, or 0")


def run(options: Namespace) -> None:
    config = read_config(options, {"sites": options.sites} if options.sites else None)
    if config.record.split != "train":
        raise MedprivError("plan forecasts training. For a validation's noise, use its --dry-run.")
    from medpriv.planning.forecast import compare, describe
    from medpriv.planning.method import forecast_of
    from medpriv.planning.work import needs_of
    from medpriv.study.room import memory_warnings
    from medpriv.study.sizing import choices_for, stated_sizes

    study = stated_sizes(config, options.shape, options.spacing, options.public, options.test)
    recipe, scans = study.recipe, study.train
    study.require_possible()
    voxel = " x ".join(f"{mm / n:.2g}" for mm, n in zip(scans.extent_mm, scans.shape, strict=True))
    say(
        f"{study.patients:,} patients at {len(study.sites)} site(s), at epsilon {recipe.epsilon:g} "
        f"and delta {recipe.delta:g}. {scans.count:,} train, {study.public.count:,} public and "
        f"{study.scored.count:,} test scans, each of {' x '.join(map(str, scans.shape))} voxels "
        f"of {voxel} mm, with {len(study.task.channels)} channel(s)."
    )
    say(f"\nThis config: {config.method}", "bold")
    needs = needs_of(forecast := forecast_of(study), study.sites)
    for number, stage in enumerate(forecast.stages(), 1):
        say(f"  {number}. {stage}")
    for note in describe(forecast, needs) + memory_warnings(needs):
        say(note)
    say("\nWith only the method and trust changed, and every site on this machine", "bold")
    with working("Comparing"):
        noises, rooms, left_out = compare(study, choices_for(config))
    show_table(noises)
    show_table(rooms)
    for note in left_out:
        say(note)
