"""One learner for each training rule: its settings, its typed state and its steps."""
