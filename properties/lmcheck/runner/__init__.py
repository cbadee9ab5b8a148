"""The one runner: draw, call, compare, shrink, confirm, diagnose."""
