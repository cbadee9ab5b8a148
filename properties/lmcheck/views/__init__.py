"""Views of results. They see nothing else."""
