"""Clips to frames and sound. Knows no model, and imports no torch, so that its workers start quickly."""
