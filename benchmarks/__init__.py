"""stagein beside the tools it replaces. `python -m benchmarks --help` lists the cases."""
