"""Model files: safetensors, with a versioned JSON description and a checksum. Nothing is pickled."""
