"""Functions of a model's parameters: activations, likelihoods and samples. They change no model."""
