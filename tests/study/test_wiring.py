"""On one machine too, the coordinator knows no private row and reaches its sites by messages."""

import ast
import gc
import re
from functools import partial
from pathlib import PurePath
from types import FunctionType, ModuleType

import pytest

from medpriv.coordinator.method import Coordinator
from medpriv.protocol.links import MemoryLink
from medpriv.protocol.wire import unpack
from medpriv.rounds.method import methods
from medpriv.site.config import Policy
from medpriv.study import wiring
from tests.helpers import ROOT, UNSAMPLED, read_rows, spending, stop, train

#: Each method's options, and how many requests it sends.
METHODS = {
    "pate": ([], 1),
    "aggregator": (["--privacy.trust", "aggregator"], 1),
    "federated": (["--method", "federated"], 4),
    "pooled": (["--method", "dpsgd"], 0),
    "per_site": (["--method", "dpsgd", "--dpsgd.per_site"], 0),
    "nonprivate": (["--method", "nonprivate"], 0),
}


def texts_within(start, skipped=()):
    """Return all text that an object leads to, through attributes, containers and closures."""
    seen, waiting, texts = {id(each): each for each in skipped}, [start], []
    while waiting:
        if id(item := waiting.pop()) in seen or isinstance(item, type | ModuleType):
            continue
        seen[id(item)] = item
        if isinstance(item, str | bytes | PurePath):
            texts.append(str(item))
        elif isinstance(item, FunctionType):  # Its globals lead to the whole program.
            waiting += [item.__closure__, item.__defaults__]
        else:
            waiting += [*gc.get_referents(item), *(item if isinstance(item, dict) else ())]
    return "\n".join(texts)


@pytest.mark.parametrize(("options", "rounds"), METHODS.values(), ids=METHODS)
def test_the_coordinator_holds_no_private_row_and_exchanges_bytes(
    config, cohort, tmp_path, monkeypatch, options, rounds
):
    coordinators, requests, replies = [], [], []
    initialise, exchange = Coordinator.__init__, MemoryLink.exchange

    def keep(coordinator, study):
        initialise(coordinator, study)
        coordinators.append(coordinator)

    def overhear(link, asking):
        requests.append(asking.content)
        replies.extend(answers := exchange(link, asking))
        return answers

    monkeypatch.setattr(Coordinator, "__init__", keep)
    monkeypatch.setattr(MemoryLink, "exchange", overhear)
    assert train(config, tmp_path, *options, *UNSAMPLED) == 0
    assert [unpack(request).body["round"] for request in requests] == [*range(1, rounds + 1)]
    assert [unpack(reply.content).body["site"] for reply in replies] == ["SiteA", "SiteB"] * rounds

    rows = [row for row in read_rows(cohort) if row["split"] != "public"]
    secrets = {str(cohort), *(row[key] for row in rows for key in ("patient", "image", "mask"))}
    (coordinator,) = coordinators
    sites = coordinator.study.link, coordinator.study.local_site
    known = texts_within([coordinator, requests, replies], skipped=sites)
    assert [secret for secret in secrets if secret in known] == []
    # The search does find what is there.
    at_the_sites = texts_within(sites)
    assert "images/public" in known and all(secret in at_the_sites for secret in secrets)


@pytest.mark.parametrize("method", ["pate", "federated"])
def test_the_sites_apply_their_policy(config, tmp_path, monkeypatch, capsys, method):
    monkeypatch.setattr(wiring, "OwnPolicy", partial(wiring.OwnPolicy, max_steps=3))
    assert train(config, tmp_path, "--method", method, *UNSAMPLED) == 2
    assert "policy.max_steps" in capsys.readouterr().err
    assert not (tmp_path / "release").exists() and not any(spending().values())


@pytest.mark.parametrize("method", ["pate", "federated", "dpsgd"])
def test_a_studys_own_sites_allow_more_than_a_hospital_would(config, tmp_path, monkeypatch, method):
    steps, epsilon = Policy().max_steps + 1, Policy().max_epsilon + 1
    options = ["--method", method, *UNSAMPLED, "--privacy.epsilon", epsilon]
    options += ["--teachers.training.steps", steps, "--model.training.steps", steps]
    # A site turns to its patients only for a request that its policy allows.
    monkeypatch.setattr(wiring.Wiring, "site_data", stop)
    assert train(config, tmp_path, *options) == 130


def constants_tested(tree):
    """Yield every constant that code compares with, matches, or looks up."""
    for node in ast.walk(tree):
        parts = [node] if isinstance(node, ast.Compare | ast.MatchValue) else []
        parts += filter(None, node.keys) if isinstance(node, ast.Dict) else ()
        parts += [node.slice] if isinstance(node, ast.Subscript) else []
        found = (each for part in parts for each in ast.walk(part))
        yield from (each for each in found if isinstance(each, ast.Constant))


def test_nothing_outside_a_methods_folder_tests_its_name():
    package, faults = ROOT / "medpriv", []
    built_in = {folder.name for folder in (package / "methods").iterdir()} & methods().keys()
    for path in {*package.rglob("*.py")} - {package / "support/migration.py"}:
        tree, names = (
            ast.parse(path.read_text()),
            built_in - {*path.relative_to(package).parts[1:2]},
        )
        # "validation" is also a split and a config's group, so it counts only beside a method.
        faults += [
            (path, n.lineno) for n in constants_tested(tree) if n.value in names - {"validation"}
        ]
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.Compare)):
            sides = [ast.unparse(side) for side in (node.left, *node.comparators)]
            is_name = any(re.search(r"(\bmethod|(method|record)\.name)$", side) for side in sides)
            faults += [(path, node.lineno)] * (is_name and "'validation'" in " ".join(sides))
    assert len(built_in) >= 5 and faults == []
