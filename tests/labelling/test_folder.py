import pytest

from medpriv import MedprivError
from medpriv.labelling.folder import claimed


def test_nothing_is_labelled_into_a_release(tmp_path):
    (release := tmp_path / "release").mkdir()
    (release / "privacy.json").write_text("{}")
    with pytest.raises(MedprivError), claimed(release / "labels", "model", overwrite=False):
        pass
    assert [path.name for path in release.iterdir()] == ["privacy.json"]
