"""The run folder, which is all that resuming, merging and scoring need. Imports no torch."""
