"""What runs in a rank: data, steps, checkpoints and dev scores."""
