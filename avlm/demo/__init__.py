"""A small example eval that needs no data of anyone else's."""
