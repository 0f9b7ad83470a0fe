"""Annotation files to a corpus, and what else makes or reads one."""
