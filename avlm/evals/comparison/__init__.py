"""Runs side by side: which answered the same rows, which of those is best, and how they differ."""
