"""`validate` names the rank and the action at fault, and spells out a deadlock."""

import random

import pytest

import bubblelab as bl


def refusal(schedule):
    with pytest.raises(bl.ScheduleError) as caught:
        bl.validate(schedule)
    return str(caught.value), [(rank, str(action)) for rank, action in caught.value.faults]


@pytest.mark.parametrize(
    ("second_row", "action", "problem"),
    [
        ("1F0 1B0 1F1", "1B1", "is missing"),
        ("1F0 1B0", "1F1", "is missing"),
        ("1F0 1B0 1B1", "1F1", "is missing, and 1B1 needs it"),
        ("1F0 1B0 1F1 1I1", "1W1", "is missing"),
        ("1F0 1B0 1F1 1W1", "1I1", "is missing, and 1W1 needs it"),
        ("1F0 1F0 1B0 1F1 1B1", "1F0", "is repeated"),
        ("1F0 1B0 1F1 1I1 1W1 1B1", "1B1", "is repeated as I or W"),
        ("1B0 1F0 1F1 1B1", "1B0", "is misplaced: it comes before 1F0"),
        ("1F0 1W0 1I0 1F1 1B1", "1W0", "is misplaced: it comes before 1I0"),
        ("1F0 1B0 1F1 1B1 0B1", "0B1", "is misplaced: virtual stage 0 lives on rank 0"),
    ],
)
def test_the_fault_is_named(second_row, action, problem):
    message, faults = refusal(bl.Schedule.from_csv(f"0F0 0F1 0B0 0B1\n{second_row}"))
    assert f"On rank 1, {action} {problem}" in message
    assert faults == [(1, action)]


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        (bl.Schedule([]), "empty"),
        (bl.Schedule([["0F0", "0B0"], []]), "rank 1 there are no actions"),
        (bl.Schedule([["0F0", "0B0"], ["2F0", "2B0"]]), "Virtual stage 1 is missing"),
        (bl.Schedule([["0F999999999", "0B999999999"]]), "0F0 is missing"),
        (bl.Schedule([["999999999F0"]]), "Virtual stage 0 is missing"),
        ("1f1b", "Expected a Schedule"),
    ],
)
def test_a_schedule_of_the_wrong_shape(schedule, cause):
    assert cause in refusal(schedule)[0]


def test_a_deadlock_is_spelled_out_without_its_bystanders():
    message, faults = refusal(bl.Schedule.from_csv("0F0 0F1 0B0 0B1\n1F0 1B0 1F1 1B1\n2F0 2F1 2B0 2B1"))
    assert message == (
        "The schedule has a deadlock: rank 1 is at 1B0 and waits for 2B0 from rank 2; "
        "rank 2 is at 2F1 and waits for 1F1 from rank 1."
    )
    assert faults == [(1, "1B0"), (2, "2F1")]


def test_a_rank_can_wait_for_itself():
    message, _ = refusal(bl.Schedule.from_csv("1F0 0F0 1B0 0B0"))
    assert "rank 0 is at 1F0 and waits for 0F0 later in its own row" in message


def test_whole_and_split_backwards_can_mix():
    assert bl.validate(bl.Schedule.from_csv("0F0 0F1 0I0 0B1 0W0\n1F0 1B0 1F1 1I1 1W1")) is None


def test_any_dropped_or_doubled_action_is_found():
    rows = bl.schedule("interleaved", 3, 4, 2).rows
    for rank, row in enumerate(rows):
        for place, action in enumerate(row):
            for changed in (row[:place] + row[place + 1 :], (*row, action)):
                _, faults = refusal(bl.Schedule([*rows[:rank], changed, *rows[rank + 1 :]]))
                assert faults == [(rank, str(action))]


def finishes(rows, last_stage):
    """A slow, separate judge: keep running any rank whose next action has its inputs."""
    rows, done = [list(row) for row in rows], set()

    def ready(stage, kind, m):
        if kind == "F":
            return stage == 0 or (stage - 1, "F", m) in done
        return (stage, "F", m) in done and (stage == last_stage or (stage + 1, "B", m) in done)

    while row := next((row for row in rows if row and ready(*row[0])), None):
        done.add(row.pop(0))
    return not any(rows)


def test_shuffled_schedules_pass_exactly_when_they_can_finish():
    rng, verdicts = random.Random(0), []
    for _ in range(400):
        start = bl.schedule("interleaved", rng.randint(1, 4), rng.randint(2, 5), rng.randint(1, 2))
        rows = [list(row) for row in start.rows]
        for row in rng.choices(rows, k=2):
            row.insert(rng.randrange(len(row)), row.pop(rng.randrange(len(row))))
        verdicts.append(finishes(rows, start.virtual_stages - 1))
        if verdicts[-1]:
            bl.validate(bl.Schedule(rows))
        else:
            assert refusal(bl.Schedule(rows))[1]
    assert 40 < sum(verdicts) < 360
