"""What the benchmarks share: a private Berth, bare runsc, a client that checks answers, and the results table."""
