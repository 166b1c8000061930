"""The one training loop, with its schedules, validation, signals and ranks."""
