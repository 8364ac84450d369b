"""Defines first drafts of kernels that TVM does not ship, on ``ldmatrix`` and ``mma``.

Their tiles are plain and their copies ordinary. Each places the barriers that it needs.
"""
