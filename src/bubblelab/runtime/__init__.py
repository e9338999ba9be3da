"""Run a schedule on real processes. Start reading at pipeline.py."""
