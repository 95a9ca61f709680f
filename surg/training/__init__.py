"""The training loop that every model shares, with its schedules, checkpoints and devices."""
