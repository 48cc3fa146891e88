"""Metrics, console, report and trackers. Internal."""
