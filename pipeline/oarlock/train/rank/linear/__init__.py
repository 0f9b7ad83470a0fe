"""A linear classifier, which scikit-learn fits and which is stored as a plain spaCy model."""
