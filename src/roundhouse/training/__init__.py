"""Fine-tuning: datasets, the job queue, the trainer and the gate."""
