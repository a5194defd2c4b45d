"""Attacking a config's own privacy plan, to see how much it really leaks."""
