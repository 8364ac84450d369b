"""Runs the machine code that ptxas makes for sm_80 on the CPU, and records what it issues."""
