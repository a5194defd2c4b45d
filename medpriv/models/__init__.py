"""Networks, their training and inference, and the model folder."""
