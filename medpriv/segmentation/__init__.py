"""The U-Net, its training, inference, scores and the model folder."""
