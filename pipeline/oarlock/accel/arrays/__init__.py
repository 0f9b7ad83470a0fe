"""The array path: from a corpus's columns to gradients and entities without a Doc."""
