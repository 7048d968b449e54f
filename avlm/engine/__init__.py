"""Turns tokenised prompts and media tensors into answers. Knows no files."""
