"""Ways to run a preparation's tasks on many cores or machines. `local` and `slurm` are datatrove's, an extra."""
