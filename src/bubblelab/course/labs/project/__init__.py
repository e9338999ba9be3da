"""The project: your own pipeline."""

from ...checking.draws import pick, table
from ...exercise import Exercise
from .checks import GPIPE, INTERLEAVED, NAIVE, ONE_F_ONE_B, check_stage, check_train, show_training

EXERCISES = [
    Exercise(
        "Stage",
        3,
        check_stage,
        hints=[
            "Lesson 1's recipe, with two ends: tokens take no gradient, and a loss needs none from outside.",
            "A backward needs the forward's input, to read its .grad, and its output, with the graph.",
            "Keep both in `held[m]`. What you return is detached; what you keep is not.",
        ],
        cases=table("stages microbatches", (2, 1), (1, 2), (3, 2), (6, 4)),
        draw=pick(stages=range(2, 7), microbatches=range(2, 6)),
    ),
    Exercise(
        "naive_step",
        5,
        NAIVE,
        hints=[
            "Print `add_messages([(1, 'F', 0), (1, 'B', 0)], 3)`, and say what each line must do.",
            "Two dicts are enough, both keyed by action: the results on this rank, and the open handles.",
            "A receive puts its empty buffer among the results. Whoever uses an entry last pops it.",
        ],
        cases=[
            {"ranks": 2, "microbatches": 1, "chunks": 1},
            {"ranks": 3, "microbatches": 4, "chunks": 1},  # unequal, and `chunk` would make only 3
            {"ranks": 3, "microbatches": 2, "chunks": 2},
            {"ranks": 2, "microbatches": 3, "chunks": 2, "flat": True},
            {"ranks": 2, "microbatches": 2, "chunks": 1, "late_waits": True},
        ],
        later_cases=1,
        draw=pick(ranks=[2, 3], microbatches=range(1, 5), chunks=[1, 2]),
        reward=NAIVE.show,
    ),
    Exercise(
        "gpipe_step",
        2,
        GPIPE,
        hints=[
            "With one chunk, a rank's only stage has the rank's own number.",
            "Only the list of actions differs from `naive_step`.",
        ],
        cases=[{"ranks": 2, "microbatches": 2}, {"ranks": 3, "microbatches": 5}],
        draw=pick(ranks=[2, 3], microbatches=range(1, 7)),
        reward=GPIPE.show,
    ),
    Exercise(
        "train",
        2,
        check_train,
        hints=[
            "It is the loop of one process, with the step in the place of the forward and the backward.",
            "`my_stages` returns a dict. One optimizer takes the parameters of all its stages' `layers`.",
        ],
        cases=[{"ranks": 2, "microbatches": 3, "chunks": 1}, {"ranks": 3, "microbatches": 2, "chunks": 2}],
        draw=pick(ranks=2, microbatches=range(1, 5), chunks=[1, 2]),
        reward=show_training,
    ),
    Exercise(
        "one_f_one_b_step",
        3,
        ONE_F_ONE_B,
        hints=[
            "Print both programs that `add_messages` makes for S=2 and M=3, and find the sends that cross.",
            "The earlier rank already sends its activation first. Only the later rank has to change.",
            "Look for a gradient's send and wait that are followed by an activation's receive and wait.",
        ],
        cases=[
            {"ranks": 2, "microbatches": 2},
            {"ranks": 3, "microbatches": 1},
            {"ranks": 3, "microbatches": 5, "flat": True},
        ],
        draw=pick(ranks=[2, 3], microbatches=range(1, 9)),
        reward=ONE_F_ONE_B.show,
    ),
    Exercise(
        "interleaved_step",
        5,
        INTERLEAVED,
        hints=[
            "Test the pieces in a cell of your own: `bl.plot(bl.simulate(bl.Schedule(rows)))` draws rows.",
            "For the clock, go round the ranks again and again. Time a rank's next action if what it needs "
            "has been timed, and otherwise go on to the next rank. If a whole round times nothing, the rows "
            "deadlock: raise an error.",
            "Collect (time, phase, action, verb) for this rank, and sort. A message's entries use the action "
            "that made it, at both ends, so that ties fall the same way.",
        ],
        cases=[
            {"ranks": 2, "microbatches": 2, "chunks": 2},
            {"ranks": 3, "microbatches": 3, "chunks": 3},
            {"ranks": 3, "microbatches": 6, "chunks": 1},
            {"ranks": 3, "microbatches": 6, "chunks": 2},
            {"ranks": 2, "microbatches": 6, "chunks": 2, "flat": True},
        ],
        draw=lambda rng: {"ranks": 3, "microbatches": 3 * rng.randint(1, 3), "chunks": rng.randint(2, 3)},
        reward=INTERLEAVED.show,
    ),
]
