from types import SimpleNamespace

import pytest

from tests.helpers import own_home
from tests.methods.cascade.support import phantoms, run_cascade, settings


@pytest.fixture(scope="session")
def studied(config, backbone, tmp_path_factory):
    """A finished cascade with two classes and an ignore label, and its questions."""
    folder = tmp_path_factory.mktemp("cascade")
    cohort = phantoms(folder, classes=2)
    own = {"data.cases": cohort, "data.classes": "[oedema, core]", "data.ignore": 9}
    with own_home(folder / "home"):
        questions = run_cascade(config, folder / "run", given := settings(backbone, **own))
    return SimpleNamespace(run=folder / "run", cohort=cohort, questions=questions, settings=given)


@pytest.fixture(autouse=True)
def no_patient_is_left_out(caplog):
    """A site turns a patient's error into a warning, which must not hide a fault from a test."""
    yield
    assert not [r.getMessage() for r in caplog.get_records("call") if "adds nothing" in r.msg]
