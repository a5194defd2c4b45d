import pytest
import torch

from medpriv import MedprivError
from medpriv.methods.pate.settings import TeacherSpec
from medpriv.protocol.wire import pack, unpack


# The teachers' default training is not TrainingSpec's own.
@pytest.mark.parametrize("settings", [{}, {"training": {}}, {"training": {"steps": 100}}])
def test_a_message_writes_every_value_out(settings):
    spec = TeacherSpec(**settings)
    message = unpack(pack("teachers", spec, {"one": torch.ones(1)}))
    assert message.body == spec.model_dump(mode="json") and message.tensors["one"] == 1
    assert message.read("teachers", TeacherSpec) == spec


def test_no_changed_byte_or_later_format_opens():
    content = pack("teachers", TeacherSpec(), {"one": torch.ones(1)})
    for at in range(len(content)):
        with pytest.raises(MedprivError):
            unpack(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
