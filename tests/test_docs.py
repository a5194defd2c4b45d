"""The manual's examples run, its commands exist, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

from medpriv import load_model
from medpriv.cli import build_parser
from medpriv.cli.train import parse_overrides
from medpriv.privacy.ledger import Ledger
from medpriv.site.config import Policy, SiteConfig
from medpriv.study.config import config_class
from medpriv.study.config_file import config_keys, find_config
from tests.dpsgd.support import Module, loader
from tests.helpers import ROOT, TINY_STUDY, files_below, read_statement

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    found = (
        (page, re.findall(f"```{language}\n(.*?)```", page.read_text(), re.S)) for page in PAGES
    )
    return [pytest.param(block, id=page.stem) for page, texts in found for block in texts]


def check_from_opacus(names):
    from opacus.accountants import PRVAccountant

    theirs, statement = PRVAccountant(), read_statement(Path())
    theirs.history = [(1.1, 50 / 200, 20)]
    assert statement["epsilon"] == pytest.approx(theirs.get_epsilon(1e-5), rel=0.01)
    assert (names["model"](names["x"]).argmax(1) == names["y"]).float().mean() > 0.7


def check_best_checkpoint(names):
    assert read_statement(Path())["validation"]["local"]["patients"] == 20
    best = torch.load(names["best"].best_model_path)["state_dict"]
    assert all(torch.equal(best[k], v) for k, v in load_file("release/weights.safetensors").items())


def check_callback(names):
    statement = read_statement(Path())
    assert statement["private"] and statement["sites"] == names["dp"].statement()["sites"]
    assert statement["sites"]["local"]["events"] and statement["epsilon"] == 8
    assert all(
        weight.isfinite().all() for weight in load_file("release/weights.safetensors").values()
    )
    assert "report.html" in files_below(Path("release"))


def check_clustering(names):
    model = names["model"]
    found = model.predict(names["reports"])[:, model.preferences_[[0, 3]].argmax(1)]
    assert np.abs(found - names["labels"]).mean() < 0.1


def check_kmeans(names):
    assert np.abs(names["found"].centres - [[3, 0], [-3, 0]]).max() < 1
    assert (
        names["found"].statement["epsilon"]
        == Ledger(Path("shapes.ledger")).runs()[0].budget.epsilon
        == 1
    )


def check_plain_monai(names):
    images, model = torch.randn(2, 2, 24, 24), load_model("runs/demo/release/model")
    assert torch.equal(names["network"](images), model.network.cpu()(images))


def check_study(names):
    assert names["release"].statement == read_statement(Path("runs/a"))
    assert names["release"].statement["epsilon"] == 4 and "test" in names["release"].scores
    mask, scan = nib.load("mask.nii.gz"), nib.load(names["scan"])
    assert mask.shape == scan.shape[:3] and np.allclose(mask.affine, scan.affine)


#: What must hold after an example, by a call that it makes.
CHECKS = {
    "DifferentialPrivacy(noise_multiplier": check_from_opacus,
    "patient_ids=ids": check_callback,
    "validation_ids=": check_best_checkpoint,
    "LabelClustering(": check_clustering,
    "private_kmeans(": check_kmeans,
    "load_state_dict(": check_plain_monai,
    "run_study(": check_study,
}


@pytest.mark.slow
@pytest.mark.usefixtures("repeatable_keys")
@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run(code, finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished / "release", "runs/demo/release")
    phantoms = {"sites": 1, "patients_per_site": 2, "public": 1, "test": 1, "size": 24}
    demo = TINY_STUDY | {"data": {"phantoms": phantoms, "test_is_public": True}}
    Path("demo.yaml").write_text(yaml.safe_dump(demo))
    monkeypatch.setattr("medpriv.study.config_file.STOCK", tmp_path)
    checks = [check for call, check in CHECKS.items() if call in code]
    assert checks, "Add a check of this example's result to CHECKS."
    exec(code, names := {"module": Module(), "loader": loader(), "ids": range(12)})
    for check in checks:
        check(names)


@pytest.mark.parametrize("script", blocks("sh"))
def test_commands_and_their_options_exist(script):
    for line in script.replace("python train.py", "medpriv train").splitlines():
        if line.startswith("medpriv "):
            words = shlex.split(line.partition(" >")[0], comments=True)
            options, rest = build_parser().parse_known_args(words[1:])
            assert set(parse_overrides(rest)) <= set(
                config_keys() if "overrides" in options else ()
            )
            if "configs/" in line:
                assert find_config(options.config).is_file()


@pytest.mark.parametrize("text", blocks("yaml"))
def test_configs_are_valid(text):
    content = yaml.safe_load(text)
    if "participants" not in content:  # NVFlare's own file.
        assert (SiteConfig if "ledger" in content else config_class()).model_validate(content)


def test_every_key_of_a_sites_config_is_described():
    page = (ROOT / "docs/site.md").read_text()
    assert [
        key for key in (*SiteConfig.model_fields, *Policy.model_fields) if key not in page
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
