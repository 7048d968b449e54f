"""One rank's work: it claims clips, feeds them to an engine, and saves the records."""
