"""JSONL to rows, row selection, and grouping by clip."""
