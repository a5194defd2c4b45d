"""A site's own config. Reading it needs no PyTorch."""

import sys
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, NonNegativeInt

from medpriv.features.settings import BackboneSpec
from medpriv.models.settings import Accelerator, Precision
from medpriv.rounds.method import methods, register_methods
from medpriv.support.errors import MedprivError
from medpriv.support.identities import Identities
from medpriv.support.spec import Count, Millimetres, Names, Place, Positive, Processes, Spec, within
from medpriv.support.yaml_files import read_yaml


class Policy(Spec):
    """What a coordinator may ask of a site."""

    #: Whether the built-in limits on sizes apply as well.
    fixed_limits: ClassVar[bool] = True

    #: By default, the site's own plugins and the methods whose records say so.
    methods: Names | None = None
    #: Allow ``trust: aggregator``, in which votes leave without noise.
    raw_sums: bool = False
    #: For one request. The lifetime cap applies as well.
    max_epsilon: Positive = 10.0
    max_steps: Count = 5000
    max_parameters: Count = 5_000_000
    max_megabytes: Count = 1000
    #: The backbones that a request may use: folders, or names on huggingface.co.
    backbones: tuple[str, ...] = (BackboneSpec().name,)
    #: The fewest colluding sites that a secure sum must allow for. Unset, it is refused.
    colluders: NonNegativeInt | None = None
    #: The fewest sites that a secure sum may have. By default, more than half of the roster.
    min_sites: Count | None = None
    #: Answer without a roster, although anybody could then have written a request.
    unsigned: bool = False
    #: For a signed request.
    max_age_days: Positive = 30.0
    #: Limits on the forecast of one request. The hours are those of one core.
    max_hours: Positive = 48.0
    max_memory_gigabytes: Positive = 8.0
    max_disk_gigabytes: Positive = 100.0

    @property
    def allowed_methods(self) -> list[str]:
        usual = [name for name, method in methods().items() if method.is_allowed_by_default]
        return usual if self.methods is None else list(self.methods)

    @property
    def max_bytes(self) -> int:
        return self.max_megabytes * 10**6


class OwnPolicy(Policy):
    """For a study on one machine, whose owner wrote the request and may make it any size."""

    fixed_limits = False
    max_steps: Count = sys.maxsize
    max_parameters: Count = sys.maxsize
    max_megabytes: Count = sys.maxsize


class LargestScan(Spec):
    """The sizes that a site's costs are forecast from. A scan beyond them is a fault."""

    voxels: tuple[Count, Count, Count] = (512, 512, 192)
    mm: tuple[Millimetres, Millimetres, Millimetres] = (400.0, 400.0, 400.0)
    #: A patient may have more scans than this if they are smaller.
    per_patient: Count = 2


class SiteConfig(Identities):
    """A site's patients, ledger and policy."""

    name: str = Field(min_length=1)
    cases: Place
    #: Holds teachers, stored updates and the log. It never leaves the site.
    folder: Place = Path("private")
    #: Where the desk looks for requests, and puts the replies.
    inbox: Place = Path("inbox")
    ledger: Place
    lifetime_epsilon: Positive | None
    lifetime_delta: Positive | None = Field(lt=1)
    largest_scan: LargestScan = LargestScan()
    policy: Policy = Policy()
    #: An answer leaves after a whole multiple of this, so that its timing says nothing of patients.
    #: By default it is twice what the round may take with scans of the declared size.
    round_seconds: Annotated[Positive, within(86_400)] | None = None
    #: The folders of methods that are not built in.
    plugins: tuple[Place, ...] = ()
    workers: Processes | None = None
    accelerator: Accelerator = "auto"
    #: This site's own copy of every party's public keys. With it, all messages are signed.
    roster: Place | None = None
    precision: Precision = "32-true"
    #: The folder with the votes of teachers that this site trained itself.
    teachers: Place | None = None
    #: Where prepared scans are kept until a plan ends. By default, in ``folder``.
    scratch: Place | None = None

    @property
    def keys(self) -> Path:
        """The folder also names the ledger, which is what keeps a mask from being used twice."""
        return self.folder / "site.keys"

    @property
    def writer(self) -> str:
        """Tells this site's unfinished files from those of others who write in the same folder."""
        return f"{self.name} {self.folder.resolve()}"

    @classmethod
    def load(cls, path: Path) -> Self:
        """Relative paths start at the file's folder, so that every command finds one ledger."""
        config = cls.checked(read_yaml(path), f"{path}: not a valid site config")
        home = path.resolve().parent
        plugins = register_methods(home / folder for folder in config.plugins)
        allowed = config.policy.allowed_methods + plugins * (config.policy.methods is None)
        if unknown := {*allowed} - methods().keys():
            raise MedprivError(f"{path}: policy.methods names {min(unknown)}, which is no method.")
        places = {key: home / place for key, place in config if isinstance(place, Path)}
        names = (str(home / n) if (home / n).is_dir() else n for n in config.policy.backbones)
        policy = config.policy.model_copy(update={"backbones": tuple(names), "methods": allowed})
        return config.model_copy(update={**places, "policy": policy})


def is_site_config(content: Any) -> bool:
    return isinstance(content, dict) and bool(content.keys() & {"name", "ledger"})
