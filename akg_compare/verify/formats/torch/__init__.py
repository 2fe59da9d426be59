"""torch's checkpoints, and the pickles in them, read without running any."""
