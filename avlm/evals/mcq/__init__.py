"""Scores multiple-choice rows."""
