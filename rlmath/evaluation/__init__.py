"""Benchmarks, and scoring a policy on them. Internal."""
