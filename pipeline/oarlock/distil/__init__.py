"""Distillation: a teacher labels unlabelled text, and a small student learns from that too."""
