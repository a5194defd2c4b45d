"""The model that a cascade releases: a finder, and layers that redraw its outline in a window."""
