"""Cascades with seeded weights. Their masks are intricate, so a slip in any step shows."""

import math
from pathlib import Path

import numpy as np
import torch

from medpriv.models.loading import load_model
from medpriv.models.model import HeadModel, ModelSpec, new_network

#: A head on a tiny backbone, for two channels.
PROBE = Path(__file__).parents[1] / "fixtures/format2/probe/model"
FLAT = {"size_mm": [110, 110, None], "shape": [32, 24, 32], "is_flat": True}
THIN = {"size_mm": [110, 100, 90], "shape": [24, 16, 16], "is_flat": False}
CLASSES = {"classes": ["edge", "core"]}
REGIONS = {"classes": ["whole", "core"], "regions": [[1, 2], [2]]}


def seeded_weights(shapes, seed=0):
    """Stored voxels depend on this, so never change it. NumPy keeps RandomState as it is."""
    random, weights = np.random.RandomState(seed), {}
    for name, shape in shapes.items():
        values = torch.tensor(random.standard_normal(shape)).float()
        if name.endswith("num_batches_tracked"):
            weights[name] = values.long()
        elif len(shape) > 1:
            inputs = shape[0] if name.endswith("matrix") else math.prod(shape[1:])
            weights[name] = values * math.sqrt(2 / inputs)
        else:
            weights[name] = 0.1 * values + name.endswith(("weight", "running_var"))
    return weights


def shapes_of(network):
    return {name: list(values.shape) for name, values in network.state_dict().items()}


def cascade(window=FLAT, task=None, *, is_corrected=True, seed=0, features=None):
    probe = load_model(PROBE)
    features = features or probe.features
    settings = probe.spec.model_dump() | {"features": features.spec}
    settings["task"] |= task or {}
    width = features.reader.width
    layers = {"window": window, "token_width": width, "is_corrected": is_corrected}
    spec = ModelSpec(**settings | {"snap": False, "cascade": layers})
    network = new_network(spec, features)
    network.load_state_dict(seeded_weights(shapes_of(network), seed))
    return HeadModel(spec, network, features)
