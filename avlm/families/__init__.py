"""What each family of models knows, and the steps that all families share."""
