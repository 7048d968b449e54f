"""The runner for NemotronH: its own forward pass over packed tokens, on the stock model's weights."""
