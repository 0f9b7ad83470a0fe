"""`oarlock doctor`: whether the workers are fit for a job, and the remedy where they are not."""
