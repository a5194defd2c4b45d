"""Absurd input is refused by name, before anything is charged."""

import json
import re
import shutil
from pathlib import Path

import pytest

from medpriv import MedprivError, load_model
from medpriv.methods.federated.request import FederatedRequest
from medpriv.methods.pate.deal import load_or_deal
from medpriv.protocol.roster import Roster
from medpriv.rounds.messages import Question
from medpriv.rounds.method import find_method
from medpriv.site.config import OwnPolicy, SiteConfig
from medpriv.site.service import SiteService
from medpriv.site.site import Site
from medpriv.study.config_file import load_config
from medpriv.volumes.dataset_json import read_dataset_json
from tests.helpers import ROOT, TINY_NETWORK, task_of, train

DEEP = "[" * 5000 + "]" * 5000
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))
LENGTHS = {"patch": 2, "channels": 2, "blocks": 2, "radius_mm": 2, "grid": 3, "spacing": 3}


def question(part="training", **change):
    """Return the bytes of a first round, changed behind the back of the request's own checks."""
    request = FederatedRequest(
        **{"study": "s", "task": task_of(1, 2), "epsilon": 8, "delta": 1e-5, "trust": "site"},
        **{"network": TINY_NETWORK, "training": {"steps": 3}, "rounds": {"sampling_rate": 1}},
    )
    request = request.model_copy(update={part: getattr(request, part).model_copy(update=change)})
    return Question(find_method("federated"), request).pack()


def stated_limits():
    page = (ROOT / "docs/limits.md").read_text().split("## ")[1]
    rows = re.findall(r"^\|(.*)\| ([\d,]+) \|$", page, re.M)
    assert len(rows) == page.count("\n|") - 2
    return [(key, most) for keys, most in rows for key in re.findall("`(.*?)`", keys)]


@pytest.mark.parametrize(("key", "most"), stated_limits())
def test_each_stated_limit_is_the_real_one(config, key, most):
    value = int(most.replace(",", "")) + 1
    if length := LENGTHS.get(key.rpartition(".")[2]):
        value = [value] * length
    with pytest.raises(
        MedprivError, match=rf"{key}(\S*: this)? is too large: the limit is {most}[ .]"
    ):
        load_config(config, {key: value, "data.public_masks_are_usable": True})


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("--model.network.patch [1000,1000,1000]", "the patch's number of voxels"),
        ("--model.network.channels [16000,16000]", "number of weights"),
        ("--model.network.patch [8192,8192] --model.network.channels [64,64]", "the channels"),
        ("--teachers.network.patch [512,512] --teachers.training.batch_size 99999", "teachers.tr"),
        ("--codec.grid [1000,1000,1000]", "number of cells"),
        ("--data.phantoms.patients_per_site 1000000", "number of patients"),
        ("--data.phantoms.size 800 --data.phantoms.public 1000", "size cubed"),
        ("--method federated --privacy.epsilon 1e6", "10,000"),
        ("--method federated --privacy.delta 1e-300", "1e-13"),
        pytest.param(
            "--method federated --model.training.steps 1000001", "1,000,000", marks=pytest.mark.slow
        ),
        ("--method dpsgd --dpsgd.schedule constant --dpsgd.sampling_rate 1e-9", "times the steps"),
    ],
)
def test_values_that_are_too_large_together(config, tmp_path, refused, overrides, cause):
    assert cause in refused(train, config, tmp_path, *overrides.split())


def test_a_list_with_a_faulty_item_is_not_called_short(config):
    with pytest.raises(MedprivError) as refusal:
        load_config(config, {"model.network.patch": [10**6, 8]})
    assert len(str(refusal.value).splitlines()) == 1


def test_a_large_real_study_is_within_the_limits(config):
    network = {"patch": [192, 192, 192], "channels": [32, 64, 128, 256, 320, 320]}
    model = {"network": network, "training": {"steps": 250_000, "batch_size": 32}}
    assert load_config(config, {"model": model}).model.network.patch == (192, 192, 192)


@pytest.mark.parametrize("read", [load_config, SiteConfig.load, Roster.load])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: " + "[\n" * 5000, "depth of nesting"),
        (ALIASES, "aliases expanded"),
        ("a: &a [*a]", "a group that holds it"),
        (f"a: {'9' * 5000}", "length of a number"),
        ("a: !!bool 7", "not valid YAML"),
        ("#" * 4_000_001, "size in bytes"),
    ],
    ids=["deep", "aliases", "cycle", "number", "tag", "size"],
)
def test_absurd_yaml(tmp_path, read, text, cause):
    (path := tmp_path / "odd.yaml").write_text(text)
    with pytest.raises(MedprivError, match=f"odd.yaml: .*{cause}"):
        read(path)


def test_yaml_with_40_000_keys(tmp_path):
    (path := tmp_path / "odd.yaml").write_text("".join(f"k{n}:\n" for n in range(40_000)))
    with pytest.raises(MedprivError, match="number of keys is too large: the limit is 10,000"):
        load_config(path)


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("network", {"patch": (10**6, 10**6)}),
        ("training", {"batch_size": 10**8}),
        ("training", {"batch_size": 10**6, "steps": 10**7}),
        ("training", {"steps": 10**9}),
    ],
)
def test_an_absurd_request_opens_no_patients_file(part, change):
    with pytest.raises(MedprivError, match="too large"):
        Site(OwnPolicy(), None).respond(question(part, **change))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"network": {"patch": [10**6, 10**6]}}, "network.patch.0"),
        ({"network": {"channels": [10**6, 8]}}, "network.channels.0"),
        ({"network": {"channels": [4096, 4096]}}, "weights.safetensors"),
        ({"privacy": [8]}, "model.json.*privacy"),
    ],
)
def test_absurd_model_json(finished, tmp_path, change, cause):
    path = shutil.copytree(finished / "release/model", tmp_path / "model") / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(MedprivError, match=cause):
        load_model(path.parent)


@pytest.mark.parametrize(
    ("name", "read"),
    [("model.json", lambda path: load_model(path.parent)), ("dataset.json", read_dataset_json)],
)
def test_deeply_nested_json(tmp_path, name, read):
    (tmp_path / name).write_text(f'{{"format": 1, "labels": {DEEP}}}')
    with pytest.raises(MedprivError, match=name):
        read(tmp_path / name)


@pytest.mark.parametrize("key", ["study", "pins", "ledgers"])
def test_run_json_with_a_key_missing(config, finished, tmp_path, capsys, key):
    state = json.loads((finished / "private/run.json").read_text())
    del state[key]
    (tmp_path / "private").mkdir()
    (tmp_path / "private/run.json").write_text(json.dumps(state))
    assert train(config, tmp_path) == 2
    assert re.search(rf"run.json: .*\b{key}\b", capsys.readouterr().err)


def test_a_sites_own_files_with_a_key_missing(apart):
    apart()
    config = SiteConfig.load(Path("sites/SiteA/site.yaml"))
    config.folder.mkdir(exist_ok=True)
    for name in ("site.json", "deal.json"):
        (config.folder / name).write_text('{"format": 1}')
    with pytest.raises(MedprivError, match="site.json: .*ledger"):
        SiteService(config).respond(question())
    with pytest.raises(MedprivError, match="deal.json: "):
        load_or_deal(config.folder / "deal.json", ["a"], 1, None)
