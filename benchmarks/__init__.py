"""Berth's benchmarks: one module for each, over `harness`. docs/performance.md gives the methods."""
