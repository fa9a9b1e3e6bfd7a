"""A server of several processes: a coordinator, HTTP workers, and replicas that schedule for themselves."""
