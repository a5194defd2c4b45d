"""Make a party's keys, unless it has them, and print its line for the roster.

The roster is a file with every party's line. Each party keeps its own copy, and names it as
`roster:` in its config. Messages are then signed, and secure sums become possible.
"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from medpriv.support.errors import MedprivError
from medpriv.support.names import identity
from medpriv.support.yaml_files import read_yaml


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", type=Path, help="a site's config, or a coordinator's")


def run(options: Namespace) -> None:
    from medpriv.protocol.roster import COORDINATOR, Keys, Roster
    from medpriv.site.config import SiteConfig, is_site_config
    from medpriv.study.config_file import load_config

    if is_site_config(read_yaml(options.config)):
        site = SiteConfig.load(options.config)
        name, path, roster = identity(site.name), site.keys, site.roster
        if name == COORDINATOR:
            raise MedprivError(f"{options.config}: a site on a roster cannot be named {name}.")
    else:
        study = load_config(options.config)
        name, path, roster = COORDINATOR, study.keys, study.roster
    state = "are already in" if path.exists() else "were written to"
    # Only the line goes to standard output, so that it can be added to a file.
    print(Roster({name: Keys.load_or_create(path).public}).text(), end="", flush=True)
    print(f"The secret keys {state} {path}. Never share or copy them.", file=sys.stderr)
    try:
        found = Roster.load(roster) if roster and roster.exists() else None
    except MedprivError as error:
        print(f"The roster is not ready: {error}", file=sys.stderr)
    else:
        if found:
            print(
                f"{roster} lists {len(found.sites)} site(s). Check by telephone that every party "
                f"sees this fingerprint: {found.digest()[:32]}",
                file=sys.stderr,
            )
