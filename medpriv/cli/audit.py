"""Run a config's privacy plan through the real mechanism on generated patients, and bound epsilon
from below. No private data and no real ledger is touched.
"""

from argparse import ArgumentParser, Namespace

from medpriv.cli.terminal import progress_bars, say
from medpriv.cli.train import add_config_arguments, read_config


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser, dry_run=False)
    parser.add_argument("--canaries", type=int, help="more give a closer bound, and take longer")
    parser.add_argument("--validation", action="store_true", help="audit a validation instead")
    parser.add_argument(
        "--callback-validation",
        action="store_true",
        help="audit the callback's private validation instead, at the config's epsilon and delta",
    )
    parser.add_argument("--lose-site", action="store_true", help="go on without one of the sites")


def run(options: Namespace) -> int:
    config = read_config(options)
    if options.validation:  # The audit needs none of the models that this method usually names.
        config = config.model_copy(update={"method": "validation"})
    from medpriv.audit.run import audit

    with progress_bars() as progress:
        verdict = audit(
            config,
            options.canaries,
            progress,
            loses_site=options.lose_site,
            of_callback_validation=options.callback_validation,
        )
    say(f"Claimed epsilon: {verdict.claimed:g} at delta {config.privacy.delta:g}")
    say(
        f"Lower bound from {verdict.canaries} canaries: {verdict.bound:.2f} at 95% confidence "
        f"({verdict.bound / verdict.claimed:.0%} of the claim), {verdict.sure_bound:.2f} at 99.9%"
    )
    say(
        "The bound assumes that the mechanism is Gaussian-DP: the attack bounds mu, which is "
        "converted to epsilon. An audit can refute a guarantee, but cannot prove one."
    )
    if verdict.passed:
        say("PASSED: the attack learned no more than the claim allows.", "green")
        return 0
    say("FAILED: the attack learned more than the claim allows. Release nothing.", "bold red")
    return 1
