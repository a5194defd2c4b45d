"""Scans as the tokens of a frozen backbone."""
