"""What follows a run, and what starts several: stages, pipelines and suites."""
