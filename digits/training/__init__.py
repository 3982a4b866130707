"""Training. The loop is in trainer.py, and the step in step.py."""
