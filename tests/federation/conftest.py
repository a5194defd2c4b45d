import pytest

from medpriv.study.config_file import load_config
from medpriv.study.split import split_study


@pytest.fixture
def apart(config, tmp_path, monkeypatch):
    """Lay the tiny study out as two sites and a coordinator in the current folder."""

    def lay_out(**overrides):
        monkeypatch.chdir(tmp_path)
        return split_study(load_config(config, {"output": "run", **overrides}), tmp_path)

    return lay_out
