"""The output folder: its trainings, history, gate and wheels. No other package knows its layout."""
