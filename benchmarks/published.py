"""List the scans of the public cohorts by hash, so that the stock configs may score them openly.

python benchmarks/published.py DATA > medpriv/volumes/published.txt
"""

import sys
import textwrap
from pathlib import Path

from medpriv.volumes.checks import survey_cases
from medpriv.volumes.manifest import read_manifest


def main(data: Path) -> None:
    cases = [case for path in data.glob("*/cases.csv") for case in read_manifest(path).cases]
    hashes = {own[:12] for f in survey_cases(cases).findings for own in f.signatures if own}
    print(textwrap.fill(" ".join(sorted(hashes)), 100))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
