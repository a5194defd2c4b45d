from medpriv.methods.pate.codecs.lowpass import LowPassCodec
from medpriv.methods.pate.codecs.settings import LowPassSettings
from medpriv.protocol.federated import TrainingPlan
from medpriv.protocol.pate import PublicScan, VoteRequest
from medpriv.protocol.settings import TeacherSpec
from medpriv.protocol.sums import VoteAnswer
from medpriv.protocol.wire import unpack
from medpriv.site.config import Policy
from medpriv.site.pate import Voter
from medpriv.site.site import Site
from medpriv.volumes.scans import Task
from tests.helpers import TINY_NETWORK, TINY_STUDY

TASK = Task(channels=("t1", "flair"), classes=("lesion",))
CODEC = LowPassCodec(LowPassSettings(kind="lowpass"))


def ask(scans, trust="site", per_site=None):
    return VoteRequest(
        study="test",
        task=TASK,
        teachers=TeacherSpec(per_site=per_site, **TINY_STUDY["teachers"]),
        codec=CODEC.settings,
        codec_sha256=CODEC.sha256(),
        code_size=CODEC.size((1, 1, 1, 1)),
        scans=[PublicScan(sha256="", shape=scan.shape) for scan in scans],
        epsilon=50,
        delta=1e-5,
        trust=trust,
    )


def answer(premises, request, scans, codec=CODEC):
    """Send a site the bytes of a request, and read those that come back."""
    site = Site(Policy(max_epsilon=50, raw_sums=True), lambda _: premises)
    content = site.respond(request.pack(codec, (scan.image() for scan in scans)))
    return VoteAnswer.read(unpack(content), request)


def teachers(premises, request):
    return Voter(premises, request).teachers()


def training_plan(**rounds):
    return TrainingPlan(
        study="s",
        task=TASK,
        network=TINY_NETWORK,
        training={"steps": 3, "batch_size": 2},
        rounds={"sampling_rate": 1, **rounds},
        epsilon=8,
        delta=1e-5,
    )
