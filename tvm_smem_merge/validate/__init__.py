"""Compares a kernel before and after a rewrite, by evaluating both for every thread.

``stores.py`` checks that rewritten copies store the same values at the same places, and
``layouts.py`` that a new layout moves the elements one to one. ``strips.py``, ``conversions.py``
and ``dataflow.py`` each serve one step. They read only the two kernels, and share no analysis with
the code that made the change.
"""
