"""Finding doubtful labels, with models that never saw them."""
