"""python -m harness.bench"""

from harness.cli.command import run_command
from harness.diagnostics.benchmarks.suite import BenchmarkOptions as Flags
from harness.diagnostics.benchmarks.suite import run_benchmarks

if __name__ == "__main__":
    run_command(Flags, run_benchmarks)
