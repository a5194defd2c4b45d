"""Running a study live on NVFlare, which carries its messages and nothing else."""
