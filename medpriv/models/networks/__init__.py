"""One module for each ``kind`` of network, with ``build`` and ``describe`` as in ``unet``."""

#: Added to each class's output at the start, so that a network predicts background, as most
#: voxels are.
FOREGROUND_LOGIT = -3.0
