"""All that knows TVM's IR nodes: reading a kernel into the planner's model, and rewriting it."""
