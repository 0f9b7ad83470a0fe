"""A model's scores on annotated data, their uncertainty, comparisons and the report."""
