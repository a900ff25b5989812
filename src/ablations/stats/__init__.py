"""Intervals, tests and verdicts for any score. docs/statistics.md gives the method."""
