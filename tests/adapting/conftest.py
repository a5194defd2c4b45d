from types import SimpleNamespace

import pytest

from medpriv import adapt_model
from tests.adapting.support import lessons_of
from tests.fixtures.write_released import seeded_noise
from tests.helpers import own_home, write_rows
from tests.study.support import rows, study


@pytest.fixture(scope="session")
def adapted(tmp_path_factory):
    """A U-Net that one step of DP-SGD taught next to nothing, adapted on four other patients."""
    folder = tmp_path_factory.mktemp("adapted")
    with own_home(folder / "home"), pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        with seeded_noise():
            assert study("run", rows("far away"), "--seed", 1) == 0
        lessons_of(patch, 40, 0.15)
        release, cases = folder / "run/release/model", rows("ann bob cat dan")
        result = adapt_model(release, write_rows(folder / "own.csv", cases), folder / "ours")
    return SimpleNamespace(release=release, cases=cases, result=result, home=folder / "home")
