"""The process's surroundings: devices, other libraries' arrays, ranks and seeds."""
