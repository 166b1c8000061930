"""The scikit-learn estimators: settings, checks of input, and thin methods. Their learners hold the state."""
