"""What ranks do together: plan a save, write it, and fail as one."""
