"""Labelling folders of scans, and scoring their masks."""
