"""Many trainings of one corpus, side by side, and the choice among them."""
