from pathlib import Path

import pytest
import yaml

from medpriv.features import backbone as backbones
from medpriv.site.config import Policy
from tests.rounds.support import coordinate, site


def test_a_site_trains_by_default_but_does_not_validate():
    assert sorted(Policy().allowed_methods) == ["cascade", "federated", "pate", "probe"]


@pytest.mark.parametrize("method", ["cascade", "probe"])
def test_a_plain_config_needs_no_list_in_a_policy(apart, backbone, monkeypatch, offline, method):
    """The tiny backbone stands in for the default one, which would be downloaded."""
    load, folders = backbones._load, {"facebook/dinov2-small": str(backbone)}
    monkeypatch.setattr(backbones, "_load", lambda name, stamp: load(folders[name], stamp))
    apart(method=method)
    path = Path("sites/SiteA/site.yaml")
    plain = yaml.safe_load(path.read_text()) | {"policy": {"unsigned": True}}
    path.write_text(yaml.safe_dump(plain))
    assert coordinate() == site("SiteA") == 0 and Path("answers/SiteA.medpriv").exists()
