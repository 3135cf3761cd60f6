"""Running a plan: requests go to an executor, and its results to the placer."""
