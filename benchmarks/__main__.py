"""Runs the suite: python -m benchmarks [--quick] [--shape 128x784x500 ...] [--data FOLDER] [pytest's options]."""

import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    here = Path(__file__).parent
    options = ["-o", "python_files=bench_*.py", "-o", "python_functions=bench_*", "-p", "no:xdist", "-q"]
    table = ["--benchmark-columns=median,iqr,rounds", "--benchmark-name=short"]
    raise SystemExit(pytest.main([str(here), *options, *table, *sys.argv[1:]]))
