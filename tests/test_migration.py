"""Defaults may change. What a release stored, and its digests, may not."""

from pathlib import Path
from typing import Any, get_args

import pytest
from pydantic import create_model

from medpriv.dpsgd.settings import Settings
from medpriv.methods.pate.codecs.settings import PcaSettings
from medpriv.models.loading import load_spec
from medpriv.models.model import ModelSpec
from medpriv.privacy.provenance import Inherited
from medpriv.protocol.wire import unpack
from medpriv.rounds.messages import Question
from medpriv.rounds.method import methods
from medpriv.study.config_file import STOCK, config_class, load_config
from medpriv.support.migration import FIRST_DEFAULTS
from medpriv.support.spec import Spec
from tests.fixtures.write_released import FIXTURES
from tests.rounds.support import unsigned

#: These say where things are, on which machine, or what a study is called. No digest holds them.
FREE = {
    "StudyConfig": {
        "plugins",
        "output",
        "sites",
        "runtime",
        "validation",
        "study",
        "roster",
        "keys",
    },
    "DataConfig": {"cases"},
}


def unmigrated(kind):
    """Yield each setting that has a default, but no frozen one."""
    if isinstance(kind, type) and issubclass(kind, Spec):
        names = [base.__name__ for base in kind.__mro__]
        frozen = {key for name in names for key in FIRST_DEFAULTS.get(name, ())}
        for key, field in kind.model_fields.items():
            if key not in FREE.get(kind.__name__, ()):
                yield from [] if field.is_required() or key in frozen else [f"{names[0]}.{key}"]
                yield from unmigrated(field.annotation)
    for part in get_args(kind):
        yield from unmigrated(part)


def test_every_setting_has_its_entry_in_the_migration():
    requests = [method.load("request") for method in methods().values()]
    for kind in (config_class(), ModelSpec, Settings, *requests):
        assert not {*unmigrated(kind)}, "Add these to medpriv/support/migration.py."


def test_a_new_setting_is_noticed():
    network = ModelSpec.model_fields["network"].annotation
    later = create_model("Later", __base__=network, dropout=(float, 0.1))
    model = create_model("Model", __base__=ModelSpec, network=(later | None, ...))
    assert [*unmigrated(model)] == ["Later.dropout"]


def groups_in(value):
    if isinstance(value, Spec):
        yield value
    parts = vars(value).values() if isinstance(value, Spec) else value
    for part in parts if isinstance(value, Spec | tuple) else ():
        yield from groups_in(part)


@pytest.fixture(scope="module")
def stored():
    requests = [path.read_bytes() for path in FIXTURES.glob("*/**/request.medpriv")]
    return [
        *(Question.read(unpack(unsigned(content))).request for content in requests),
        *(load_spec(path.parent)[0] for path in FIXTURES.rglob("model.json")),
        *map(load_config, [*FIXTURES.rglob("private/config.yaml"), *STOCK.glob("*.yaml")]),
        Settings(epsilon=8, delta=1e-5),
        PcaSettings(kind="pca"),
        Inherited(sha256="0" * 64, epsilon=8, delta=1e-5),
    ]


def test_no_default_of_a_class_reaches_a_stored_meaning_or_a_digest(stored):
    """Each group is read by a class whose every default has become nonsense."""
    tried = set()
    for group in {(type(g), g.digest()): g for each in stored for g in groups_in(each)}.values():
        kind = type(group)
        frozen = {
            k: v for base in kind.__mro__ for k, v in FIRST_DEFAULTS.get(base.__name__, {}).items()
        }
        fields = {key: field for key, field in kind.model_fields.items() if key in frozen}
        changed: dict[str, Any] = {
            key: (field.rebuild_annotation(), "nonsense") for key, field in fields.items()
        }
        later = create_model(kind.__name__, __base__=kind, **changed)
        written = group.model_dump(mode="json")
        short = {key: value for key, value in written.items() if frozen.get(key, ...) != value}
        read = later.stored(short)
        assert read.model_dump(mode="json") == written and read.digest() == group.digest()
        tried |= {base.__name__ for base in kind.__mro__}
    assert tried >= FIRST_DEFAULTS.keys()


def test_a_stored_request_has_the_digest_that_its_answer_names():
    for request, answer in [
        ("format1/vote/request.medpriv", "format1/answer.medpriv"),
        ("format2/probe/request.medpriv", "format2/probe/answer.medpriv"),
        ("format2/secure/request.medpriv", "format2/secure/SiteA.medpriv"),
        ("format4/rounds/run/request.medpriv", "format4/rounds/kept/answers/SiteA.medpriv"),
    ]:
        asked, given = (unpack(unsigned(Path(FIXTURES, n).read_bytes())) for n in (request, answer))
        assert Question.read(asked).request.digest() == given.body["request"]
