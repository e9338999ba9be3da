"""Measuring a run: when each action ran, and how many bytes it held."""
