"""Linux plumbing: child processes, cgroup limits and stack dumps."""
