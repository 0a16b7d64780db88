"""Benchmarks as jobs, and the pages that compare their results."""
