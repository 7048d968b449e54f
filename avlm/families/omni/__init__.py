"""Nemotron Omni."""
