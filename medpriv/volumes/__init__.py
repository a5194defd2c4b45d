"""NIfTI files, their geometry, manifests and phantoms."""
