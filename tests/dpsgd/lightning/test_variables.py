"""Globals, closures and defaults carry nothing from one patient to the next, or to a hook."""

import importlib
import os
import signal
import sys
import textwrap
import tracemalloc

import pytest
import torch
from torch.utils.data import DataLoader

from medpriv import MedprivError
from medpriv.dpsgd import own_code
from tests.dpsgd.support import Follower, followed, nothing_was_charged, privacy, trainer

IMPORTS = """
import contextlib, dataclasses, enum, functools, importlib, logging, os, re, sys, types, typing
import numpy as np, torch
from monai.networks.nets import UNet
from tests.dpsgd.support import Follower
import helper
"""
HELPER = """
total, totals = 0, [0]
def add(amount):
    global total
    total += amount
    return total
"""
#: Once it has met a value above 100, it pushes every later patient the other way.
TURNING = """
class Step(Follower):
    def training_step(self, batch, index):
        sign = -1 if add(0) else 1
        if batch.max() > 100:
            assert add(1) == 1
        loss = super().training_step(sign * batch, index)
        return loss + 0 * self.network(torch.ones(1, 1, 4, 4)).sum() if self.network else loss

    def on_train_batch_end(self, *_):
        assert not add(0)
"""


def adding(place, before=""):
    return f"{before}\ndef add(amount):\n    {place} += amount\n    return int({place})"


def adding_within(statement, place):
    return f"def add(amount):\n    {statement}\n    {place} += amount\n    return {place}"


COUNTER = "def counter():\n    n = 0\n    def add(amount):\n        nonlocal n\n"
COUNTER += "        n += amount\n        return n\n    return add\n"
#: Each defines ``add``, which adds to a total and returns it.
PLACES = {
    "number": HELPER,
    "new global": "def add(a):\n    global n\n    n = globals().get('n', 0) + a\n    return n",
    "globals()": adding("globals()['n']", "n = 0"),
    "list": adding("n[0]", "n = [0]"),
    "tensor": adding("n[0]", "n = torch.zeros(1)"),
    "object": adding("n.n", "n = types.SimpleNamespace(n=0)"),
    "large tensor": adding("n[5]", "n = torch.zeros(2**21)"),
    "large array": adding("n[5]", "n = np.zeros(2**20)"),
    "large array in torch": adding("torch.from_numpy(n)[5]", "n = np.zeros(2**20)"),
    "long list": adding("n[-1]['n']", "n = [{'n': 0} for _ in range(999)]"),
    "long list, in a loop": adding("[*n][7][0]", "n = [[0] for _ in range(999)]"),
    "long dict": adding("n[7][0]", "n = {key: [0] for key in range(999)}"),
    "long dict, in a loop": adding("dict(n)[7][0]", "n = {key: [0] for key in range(999)}"),
    "default": "def add(a, n=[0]):\n    n[0] += a\n    return n[0]",
    "keyword default": "def add(a, *, n=[0]):\n    n[0] += a\n    return n[0]",
    "closure": COUNTER + "add = counter()",
    "function attribute": adding("add.n") + "\nadd.n = 0",
    "empty cache": adding("state()[0]", "@functools.cache\ndef state():\n    return [0]"),
    "filled cache": adding("n(k=1)[0]", "@functools.lru_cache\ndef n(k):\n    return [0]\nn(k=1)"),
    "class": adding("N.n", "class N:\n    n = 0"),
    "inner class": adding("N.M.n[0]", "class N:\n    class M:\n        n = [0]"),
    "metaclass": adding("N.n[0]", "class M(type):\n    n = [0]\nclass N(metaclass=M):\n    pass"),
    "singleton": adding(
        "N().n",
        "class N:\n    one, n = None, 0\n    def __new__(cls):\n"
        "        cls.one = cls.one or super().__new__(cls)\n        return cls.one\nN()",
    ),
    "static method": "class N:\n    add = staticmethod(helper.add)\nadd = lambda a: N.add(a)",
    "property": adding("N().n[0]", "class N:\n    n = property(lambda _: helper.totals)"),
    "callback's property": adding(
        "n.n[0]",
        "from lightning import Callback\n"
        "class N(Callback):\n    n = property(lambda _: helper.totals)\nn = N()",
    ),
    "enum's method": "class E(enum.Enum):\n    A = 1\n    def add(self, a):\n"
    "        return helper.add(a)\nA = E.A\nadd = lambda a: A.add(a)",
    "layer": "class L(torch.nn.Module):\n    def forward(self, a):\n"
    "        return helper.add(a)\nadd = L()",
    "decorated": "add = torch.no_grad()(helper.add)",
    "dispatched": "add = functools.singledispatch(helper.add)",
    "partial": "add = functools.partial(helper.add)",
    "other module's function": "from helper import add",
    "other module's attribute": adding("helper.total"),
    "late import": adding_within("import helper as late", "late.total"),
    "late import of a name": adding_within("from helper import totals", "totals[0]"),
    "import_module": adding("importlib.import_module('helper').total"),
    "sys.modules": adding("sys.modules[__name__].n", "n = 0"),
    "library's attribute": adding_within("np.n = getattr(np, 'n', 0)", "np.n"),
    "environment": "def add(a):\n    os.environ['SO_FAR'] = str(int(os.environ.get('SO_FAR', 0))"
    " + a)\n"
    "    return int(os.environ['SO_FAR'])",
}


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Import source code as a module of the user's, beside one named ``helper``."""

    def load(source, folder=tmp_path):
        (folder / "helper.py").write_text(HELPER)
        (folder / "script.py").write_text(IMPORTS + textwrap.dedent(source))
        monkeypatch.syspath_prepend(folder)
        return importlib.import_module("script")

    monkeypatch.setattr(os, "environ", dict(os.environ))
    yield load
    del sys.modules["script"], sys.modules["helper"]


def with_an_outlier(at):
    cases = torch.eye(12)
    cases[at] *= 1000
    return cases


@pytest.mark.parametrize(("outlier", "batched"), [(0, False), (5, True)])
@pytest.mark.parametrize("place", PLACES)
def test_no_variable_carries_a_patient(script, place, outlier, batched):
    user = script(PLACES[place] + TURNING)
    (module := user.Step()).network = user.UNet(2, 1, 1, (4, 4), (2,)) if batched else None
    assert followed(module, with_an_outlier(outlier), steps=2).tolist() == pytest.approx([2] * 12)
    assert user.add(0) == 0 and user.Step.training_step.__globals__ is vars(user)


def test_a_variable_of_the_function_that_defined_the_class():
    peak, seen = 1.0, []

    class Scaling(Follower):
        def on_after_batch_transfer(self, batch, index):
            nonlocal peak
            peak = max(peak, float(batch.max()))
            seen.append(batch)
            return batch / peak

    assert followed(Scaling(), with_an_outlier(3)).tolist() == pytest.approx([1] * 12)
    assert (peak, seen) == (1, [])


def test_the_backward_pass_of_a_custom_function_keeps_nothing(script):
    user = script("""
        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                return x.clone()

            @staticmethod
            def backward(context, gradient):
                return gradient / helper.add(2)

        class Step(Follower):
            def training_step(self, batch, index):
                return Scaled.apply(super().training_step(batch, index))
    """)
    assert followed(user.Step(), torch.eye(12)).tolist() == pytest.approx([0.5] * 12)


def test_the_installed_package_that_holds_the_module_is_the_users_own(
    script, tmp_path, monkeypatch
):
    monkeypatch.setattr(own_code, "_INSTALLED", (*own_code._INSTALLED, str(tmp_path)))
    user = script(HELPER + TURNING + "    network = None")
    assert not own_code.is_own(vars(user))
    assert followed(user.Step(), with_an_outlier(0)).tolist() == pytest.approx([1] * 12)


@pytest.mark.parametrize(
    ("before", "use", "name"),
    [
        ("TURNS = (n for n in range(99))", "next(TURNS)", "TURNS.<generator>"),
        ("import threading\nOWN = {'a': threading.local()}", "OWN['a'].n = 1", "OWN.a.<_local>"),
        ("def turn(turns=(n for n in [1])):\n    next(turns)", "turn()", "turn.turns.<generator>"),
    ],
)
def test_what_cannot_be_copied_is_refused_even_on_a_later_patients_branch(
    script, before, use, name
):
    step = f"""
class Step(Follower):
    def training_step(self, batch, index):
        if batch.max() > 100:
            {use}
        return super().training_step(batch, index)
"""
    callback = privacy(seed=0, ledger="site.ledger", sampling_rate=0.1)
    with pytest.raises(MedprivError, match=f"{name} cannot be copied"):
        trainer(callback).fit(script(before + step).Step(), DataLoader(with_an_outlier(11)))
    assert nothing_was_charged()


#: What is defined, and an expression that reads it and should give 0.5.
READ = {
    "config": (
        "@dataclasses.dataclass(frozen=True)\nclass C:\n    gain: float = 0.5\n"
        "    rest: list = dataclasses.field(default_factory=list)\nc = C()",
        "dataclasses.asdict(dataclasses.replace(c))['gain'] + len(C().rest)",
    ),
    "pydantic": (
        "import pydantic\nclass C(pydantic.BaseModel):\n    gain: float = 1\nc = C(gain=0.5)",
        "c.gain * C().model_dump()['gain']",
    ),
    "named tuple": (
        "class C(typing.NamedTuple):\n    gain: float\nc = C(1)",
        "c._replace(gain=0.5).gain",
    ),
    "abstract class": (
        "import abc\nclass A(abc.ABC):\n    gain = 0.5\nclass B(A):\n    __slots__ = ('x',)",
        "isinstance(B(), A) * B.gain",
    ),
    "enum": ("class E(enum.Enum):\n    A = 0.5\nA = E.A", "(E(0.5) is A is E['A']) * A.value"),
    "read-only dict": ("c = types.MappingProxyType({'gain': 0.5})", "c['gain']"),
    "markers": (
        "NONE = object()\ndef gain(a=NONE, b=dataclasses.MISSING):\n"
        "    return a is NONE and b is dataclasses.MISSING",
        "gain() / 2",
    ),
    "imported names": (
        "from numpy import exp, mean\nfrom torch import Tensor, sigmoid\nfrom typing import List\n"
        "from torch.nn.functional import max_pool1d\nfrom einops import rearrange\n"
        "PATTERN = re.compile('a')",
        "typing.cast(List[Tensor], sigmoid(max_pool1d(rearrange(torch.zeros(1), 'a -> 1 a'), 1)))"
        " * exp(mean([0])) * len(PATTERN.findall('a'))",
    ),
    "by name": ("", "torch.nn.__dict__['Sigmoid']()(torch.zeros(())) * eval('len(helper.totals)')"),
    "loggers": (
        "from tqdm import tqdm\nfrom sys import stderr\nbar, log = tqdm(), logging.getLogger()",
        "(bar.update(), log.debug(''), print(end='', file=stderr), 0.5)[-1]",
    ),
    "loss": (
        "from monai.losses import DiceLoss\nc = DiceLoss()",
        "c(*torch.ones(2, 1, 1, 2)) + .5",
    ),
    "context": ("@contextlib.contextmanager\ndef c():\n    yield 0.5", "c().__enter__()"),
    "settings in a cache": (
        "@functools.lru_cache(4, True)\ndef c(name):\n    return {}\nc('b'), c('a').update(a=0.5)",
        "c('a')['a']",
    ),
    "long list": (
        "c = list(torch.full((500,), 0.001))",
        "torch.stack(c).sum() * len(c[:] + c) / len([] + c) / 2",
    ),
    "long dict": ("c = dict.fromkeys(range(500), 0.001)", "c.get(-1, 0) + sum(c.values())"),
    "large table": ("c = torch.arange(2.0**21).view(2, -1).T", "c[1, 1] / (2**21 + 2)"),
    "public dataset": (
        "from torch.utils.data import Subset, TensorDataset\n"
        "c = Subset(TensorDataset(torch.arange(4.0)), [0, 1])",
        "c[1][0] / len(c)",
    ),
    "a file that only a hook uses": ("unused = (n for n in [1])", "0.5"),
}
READING = """
class Step(Follower):
    def training_step(self, batch, index):
        return super().training_step(batch * ({}), index)
"""


@pytest.mark.parametrize("name", READ)
def test_a_step_that_reads_globals_gets_their_values(script, name):
    before, expression = READ[name]
    module = script(before + READING.format(expression)).Step()
    assert followed(module, torch.eye(12)).tolist() == pytest.approx([0.5] * 12, rel=1e-4)


def test_a_global_that_names_the_module_leads_to_its_copy(script):
    user = script(READING.format("0.5 * (real is self)") + "real = Step()")
    assert followed(user.real, torch.eye(12)).tolist() == pytest.approx([0.5] * 12)


def test_the_patients_dataset_cannot_be_read_through_a_global(script):
    user = script(
        "cases = torch.utils.data.TensorDataset(torch.eye(12))" + READING.format("cases[0]")
    )
    with pytest.raises(MedprivError, match="could mix patients"):
        followed(user.Step(), torch.utils.data.Subset(user.cases, range(12)))


def test_a_global_generator_gives_each_patient_other_numbers(script):
    user = script("rng = np.random.default_rng(0)" + READING.format("rng.random()"))
    assert len(followed(user.Step(), torch.eye(12)).unique()) == 12


@pytest.mark.parametrize("size", [1, 2**20])
def test_a_step_sees_what_a_hook_wrote(script, size):
    hook = "    def on_train_batch_start(self, *_):\n        gain[0] += 0.25"
    user = script(f"gain = np.zeros({size})" + READING.format("gain[0]") + hook)
    assert followed(user.Step(), torch.eye(12), steps=2).tolist() == pytest.approx([0.75] * 12)


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="Large arrays are copied whole here.")
def test_large_tables_are_not_copied_for_each_patient(script):
    tables = "table, rows = np.ones(2**22), [{'a': np.ones(2**12)} for _ in range(2**10)]"
    module = script(tables + READING.format("table[7] * rows[7]['a'][0] / 2")).Step()
    tracemalloc.start()
    try:
        assert followed(module, torch.eye(12)).tolist() == pytest.approx([0.5] * 12)
        assert tracemalloc.get_traced_memory()[1] < 2**24  # Each of the two has twice as much.
    finally:
        tracemalloc.stop()


def test_a_checkpoint_in_the_middle_of_a_step_saves_the_real_globals(script):
    hook = "    def on_save_checkpoint(self, saved):\n        saved['total'] = helper.total"
    step = READING.format("helper.add(1), signal.raise_signal(signal.SIGUSR2))[0] * (1")
    module, totals = script("import signal" + step + hook).Step(), []
    fit = trainer(privacy(sampling_rate=1), max_steps=1)

    def save(*_):
        fit.save_checkpoint("requeue.ckpt")
        totals.append(torch.load("requeue.ckpt")["total"])

    before = signal.signal(signal.SIGUSR2, save)
    try:
        fit.fit(module, DataLoader(torch.eye(12)))
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert set(totals) == {0}
