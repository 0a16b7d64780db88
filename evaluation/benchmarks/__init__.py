"""Each task's questions, and how their answers are marked."""
