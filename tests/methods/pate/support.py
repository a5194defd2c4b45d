from medpriv.methods.pate.codecs.lowpass import LowPassCodec
from medpriv.methods.pate.codecs.settings import LowPassSettings
from medpriv.methods.pate.request import VoteRequest
from tests.helpers import TINY_STUDY
from tests.rounds.support import TERMS

CODEC = LowPassCodec(LowPassSettings(kind="lowpass"))


def ask(images, **teachers):
    """Ask for raw votes on these (channels, x, y, z) images."""
    return VoteRequest(
        **TERMS | {"trust": "aggregator"},
        teachers=TINY_STUDY["teachers"] | teachers,
        codec=CODEC.settings,
        codec_sha256=CODEC.sha256(),
        code_size=CODEC.size((1, 1, 1, 1)),
        scans=[{"sha256": "", "shape": image.shape[1:]} for image in images],
    )
