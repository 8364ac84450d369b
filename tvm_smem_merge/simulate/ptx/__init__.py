"""Simulates the instructions of ``T.ptx``, as the PTX manual defines them."""
