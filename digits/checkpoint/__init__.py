"""The run directory, the checkpoint format and its migrations."""
