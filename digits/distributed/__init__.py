"""Multi-process runs: launch environment, device selection, collectives and coordinated stops."""
