"""Which trials to run, to stop early, and to run again."""
