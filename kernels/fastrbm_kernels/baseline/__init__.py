"""What fastrbm is measured against, in `fastrbm check` and in the benchmarks: torch.compile, and bare products."""
