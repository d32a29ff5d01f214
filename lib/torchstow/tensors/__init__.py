"""Trees of live tensors: walking them, telling which overlap, and compacting them."""
