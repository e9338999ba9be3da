"""What a `Lab` does for a learner besides checking: hints, a look at one case, and results that last."""
