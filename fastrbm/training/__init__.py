"""The one loop that drives every learner: epochs, validation, checkpoints and signals."""
