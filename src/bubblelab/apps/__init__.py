"""Jobs that join the runtime and the view: the demo, training, the doctor and the explorer's real runs."""
