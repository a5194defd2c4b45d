"""Two sites with a roster, and requests for them, in the current folder."""

import shutil
from pathlib import Path

from medpriv.study.config_file import load_config
from medpriv.study.split import split_study
from tests.rounds.support import coordinate, words
from tests.study.support import rows, write_config

NORTH = Path("sites/North/site.yaml")
INBOX = NORTH.with_name("inbox")
GLIOMA = {
    "study.name": "Glioma 2",
    "study.purpose": "Outline tumours before surgery",
    "study.approval": "EC-41",
    "study.recipients": "[North, South]",
}


def lay_out(rounds=1):
    cases = rows("ann bob cy") + rows("di ed flo", site="South") + rows("open", "public")
    own = {"output": "run", "model.training.steps": rounds, "roster": "roster.yaml"}
    split_study(load_config(write_config("study", cases, "federated"), own), Path())


def ask(output="run", **study):
    """Write a study's first request, and return its file."""
    assert coordinate("--output", output, *words(study)) == 0
    return Path(output, "request.medpriv")


def post(output, **study):
    INBOX.mkdir(exist_ok=True)
    return Path(shutil.copy(ask(output, **study), INBOX / f"{output}.medpriv"))
