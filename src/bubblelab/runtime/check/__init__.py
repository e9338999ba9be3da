"""Make sure that a step's result is one process's, before any weight moves.

docs/reference/matching.md has the rules.

checker.py         the way in: it gives each micro-batch its weight, and decides when a trial is due
counts.py          what a loss counts in one micro-batch, such as its real tokens
tables.py          every micro-batch's counts, before the step
divisor.py         which count the loss divides by, and the weights that follow
probe.py           one micro-batch, watched; it finds what no weights could mend:
                   shared_state.py, parameter_copies.py, loss_state.py, repeats.py, generators.py,
                   collectives.py and derivatives.py
watch.py           what only the real step shows: a late count, or a first write to shared state (writes.py)
trial.py           some micro-batches run together and then apart, and the two results compared
runs.py            how both run, on copies (copies.py), with rounding and noise held down (noiseless.py)
equal_weights.py   the same promise for `bl.to_pytorch`
mismatch.py        the error, and what it says of each cause
"""
