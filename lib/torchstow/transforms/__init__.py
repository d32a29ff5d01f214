"""From one index to another. Nothing is computed until the result is read or written."""
