"""Finds what would fail before a run does. `preflight` and `findings` import no torch, for a login node."""
