"""One page about one or more runs. It needs no other file, except to play a clip."""

DEFAULT_MAX_CLIPS = 100
