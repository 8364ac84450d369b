"""``autotune``: lets the user's GPU choose each kernel's options."""
