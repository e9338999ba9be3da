from bubblelab.course.notebook import Notebook
from bubblelab.teaching.marking.choice import better, with_rival
from bubblelab.teaching.marking.grade import ExerciseMark, Grade, faulty, nothing


def test_a_rival_that_the_machine_failed_to_grade_may_earn_more():
    marks = nothing(Notebook("theirs.ipynb"), 3, "").marks
    own = Grade("own.ipynb", 3, tuple(ExerciseMark(mark.name, 1, mark.possible, "") for mark in marks))
    assert with_rival(own, Grade("theirs.ipynb", 3, marks), "Why.") == own
    assert with_rival(own, faulty(Notebook("theirs.ipynb"), 3, "No space left."), "Why.").doubt == "Why."


def test_answers_that_are_split_between_two_notebooks_are_in_doubt():
    def earning(name, first, second):
        return Grade(name, 3, (ExerciseMark("first", first, 7, ""), ExerciseMark("second", second, 3, "")))

    marks = better([earning("old.ipynb", 7, 0), earning("new.ipynb", 0, 3)]).marks
    assert [(mark.points, "new.ipynb" in mark.doubt) for mark in marks] == [(7, False), (0, True)]
    assert not better([earning("old.ipynb", 7, 0), earning("new.ipynb", 7, 3)]).doubt
