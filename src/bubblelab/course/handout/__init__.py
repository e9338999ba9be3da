"""What is handed out: a learner's own copy, a class's edition and its autograder."""
