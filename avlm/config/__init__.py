"""Typed, frozen settings, resolved once. Each value knows its source."""
