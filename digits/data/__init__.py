"""From a source to batches: reading, splitting, loading and augmenting."""
