"""What the tests and the benchmarks both use to run engines. It is not installed with the package."""
