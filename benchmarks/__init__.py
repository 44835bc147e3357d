"""Berth's benchmarks: one module for each, over `harness`. README.md here gives the methods."""
