"""Has a language model score open-ended rows."""
