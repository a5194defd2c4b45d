"""A backbone's sizes, without its weights and without a download."""

import logging
from contextlib import suppress
from pathlib import Path

import torch

from medpriv.features.backbone import Backbone, require_suitable
from medpriv.features.backbone_files import REVISIONS, USUAL
from medpriv.support.errors import MedprivError

_USUAL_SIZES = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}


def hollow_backbone(name: str) -> Backbone:
    """Read the sizes from a folder or from an earlier download, or else take the default's."""
    from transformers import AutoConfig, AutoModel

    if folder := _local_folder(name):
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # A damaged config.json can raise nearly anything.
            raise MedprivError(f"{name}: this backbone's config.json cannot be read.") from error
    else:
        config = AutoConfig.for_model("dinov2", **_USUAL_SIZES)
        if name != USUAL:
            warning = "Warning: %s is not on this machine, so the sizes of %s are assumed."
            logging.getLogger("medpriv").warning(warning, name, USUAL)
    require_suitable(name, config)
    try:
        with torch.device("meta"):
            return Backbone(name, AutoModel.from_config(config, trust_remote_code=False))
    except Exception as error:
        raise MedprivError(f"{name}: this backbone cannot be built ({error}).") from error


def _local_folder(name: str) -> Path | None:
    # Even with local_files_only, transformers reaches for the network when a name is not cached.
    from huggingface_hub import try_to_load_from_cache

    if Path(name).is_dir():
        return Path(name)
    with suppress(ValueError):  # It is no name of a model.
        file = try_to_load_from_cache(name, "config.json", revision=REVISIONS.get(name))
        if isinstance(file, str):
            return Path(file).parent
    return None
