"""What all training stacks share."""
