"""One job, from files to a gated model. Prefect is not used here."""
