"""Checks the kernel that goes to code generation, by running its accesses to shared memory.

It shares no reasoning with ``analysis/`` or ``planner/``. It takes from ``ir/`` only what each
instruction does, and from ``rewrite/`` only which bytes each buffer is meant to keep to.
"""
