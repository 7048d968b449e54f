"""One self-contained page about one or more runs."""

DEFAULT_MAX_CLIPS = 100
