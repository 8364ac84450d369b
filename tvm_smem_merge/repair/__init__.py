"""Repairs the faults in shared memory that barriers alone cannot: each file handles one kind."""
