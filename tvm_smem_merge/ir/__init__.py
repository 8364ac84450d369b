"""What we know of TVM's IR: nodes, dtypes, pointers, and the effects of calls."""
