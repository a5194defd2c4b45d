"""DP-SGD for each patient, as a Lightning callback."""
