"""Is the pipeline's result one process's? docs/matching.md says what is compared, and what is not seen."""
