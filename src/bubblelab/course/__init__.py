"""The labs: their exercises, how answers are checked and graded, and what is handed out."""
