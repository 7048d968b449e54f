"""Finds what would fail before a run does. `quick`, `findings` and `training` import no torch, for a login node."""
