"""A job from its files to a gated model: the job file, and a plain function for each stage."""
