"""Flat rows: a record with `video`, `question` and other columns, made into the HF conversation form."""
