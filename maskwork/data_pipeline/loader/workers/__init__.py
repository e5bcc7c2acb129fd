"""Making batches ahead of the step, in other processes and in a thread."""
