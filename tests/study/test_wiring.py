"""On one machine too, the coordinator knows no private row and reaches its sites by messages."""

import gc
from functools import partial
from pathlib import PurePath
from types import FunctionType, ModuleType

import pytest

from medpriv import run_study
from medpriv.protocol.links import MemoryLink
from medpriv.coordinator.method import Method
from medpriv.protocol.wire import unpack
from medpriv.site.config import Policy
from medpriv.study import wiring
from tests.helpers import read_rows, read_statement, train

VOTE, MODEL = ["vote request"], ["model request"]
#: Each method's settings, and the requests that it sends.
METHODS = {
    "pate": ({}, VOTE),
    "aggregator": ({"privacy.trust": "aggregator"}, VOTE),
    "federated": ({"method": "federated"}, ["training plan", *["round"] * 4]),
    "pooled": ({"method": "dpsgd"}, MODEL),
    "per_site": ({"method": "dpsgd", "dpsgd.per_site": True}, MODEL),
    "nonprivate": ({"method": "nonprivate"}, MODEL),
}


def texts_within(start, skipped=None):
    """Return all text that an object leads to, through attributes, containers and closures."""
    seen, waiting, texts = {id(skipped): skipped}, [start], []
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


@pytest.mark.parametrize(("settings", "kinds"), METHODS.values(), ids=METHODS)
def test_the_coordinator_holds_no_private_row_and_exchanges_bytes(
    config, cohort, tmp_path, monkeypatch, settings, kinds
):
    methods, requests, replies = [], [], []
    initialise, exchange = Method.__init__, MemoryLink.exchange

    def keep(method, brief):
        initialise(method, brief)
        methods.append(method)

    def overhear(link, request, *rest):
        requests.append(request)
        replies.extend(answers := exchange(link, request, *rest))
        return answers

    monkeypatch.setattr(Method, "__init__", keep)
    monkeypatch.setattr(MemoryLink, "exchange", overhear)
    run_study(config, tmp_path, settings)
    assert [unpack(request).kind for request in requests] == kinds
    senders = ["pooled"] if methods[0].recipe.is_pooled else ["SiteA", "SiteB"]
    assert [unpack(reply.content).body["site"] for reply in replies] == senders * len(kinds)

    rows = [row for row in read_rows(cohort) if row["split"] != "public"]
    secrets = {str(cohort), *(row[key] for row in rows for key in ("patient", "image", "mask"))}
    (method,) = methods
    known = texts_within([method, requests, replies], skipped=method.brief.link)
    assert [secret for secret in secrets if secret in known] == []
    # The search does find what is there.
    behind_the_link = texts_within(method.brief.link)
    assert "images/public" in known and all(secret in behind_the_link for secret in secrets)


@pytest.mark.parametrize("method", ["pate", "federated", "dpsgd", "nonprivate"])
def test_the_sites_apply_their_policy(config, tmp_path, monkeypatch, capsys, method):
    monkeypatch.setattr(wiring, "OwnPolicy", partial(wiring.OwnPolicy, max_steps=3))
    assert train(config, tmp_path, "--method", method) == 2
    assert "4 steps, above policy.max_steps" in capsys.readouterr().err
    assert not (tmp_path / "release").exists()


@pytest.mark.parametrize("method", ["pate", "federated", "dpsgd"])
def test_a_studys_own_sites_allow_more_than_a_hospital_would(config, tmp_path, monkeypatch, method):
    full_batch = ["--dpsgd.sampling_rate", 1, "--federated.sampling_rate", 1]
    options, steps = ["--method", method, *full_batch], Policy().max_steps + 1
    assert train(config, tmp_path / "loose", *options, "--privacy.epsilon", 50) == 0
    assert read_statement(tmp_path / "loose")["epsilon"] == 50 > Policy().max_epsilon

    options += ["--teachers.training.steps", steps, "--model.training.steps", steps]
    assert train(config, tmp_path / "long", *options, "--dry-run") == 0

    def stop(*_):
        raise KeyboardInterrupt

    # A site opens its premises only for a request that its policy allows.
    monkeypatch.setattr(wiring.Wiring, "premises", stop)
    assert train(config, tmp_path / "long", *options) == 130
