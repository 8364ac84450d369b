"""Changes to the copies between global and shared memory."""
