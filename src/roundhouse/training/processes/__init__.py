"""The processes of a job, and what the built-in trainers share."""
