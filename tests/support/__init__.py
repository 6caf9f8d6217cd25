"""What the tests and the benchmarks share: servers, generated sources and judges."""
