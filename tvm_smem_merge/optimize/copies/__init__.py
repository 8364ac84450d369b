"""Optimises copies between global and shared memory: ``coalesce_copies`` and ``direct_copies``.

1. ``recognition.py`` finds each copy once, and describes it as a ``Copy``.
2. ``planner.py`` chooses its mapping to threads, its width and its instruction, by cost.
3. ``emission.py`` writes the chosen copies. An async copy is left as an annotated store
   (``async_copies.py``), which layouts and pipelining treat like any other.
4. ``waits.py`` adds waits for the async copies that no pipeline waits for.
5. After the pool is planned, the target's module in ``instructions/`` lowers each annotation.
"""
