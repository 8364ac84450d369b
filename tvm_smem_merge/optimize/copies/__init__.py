"""Optimises copies between global and shared memory: ``coalesce_copies`` and ``direct_copies``.

1. ``recognition.py`` finds each copy once, and describes it as a ``Copy``.
2. ``planner.py`` chooses its mapping to threads, its width and its instruction, by cost.
3. ``emission.py`` writes the chosen copies. A direct copy is left as a mark (``marks.py``), which
   layouts and pipelining treat as an ordinary store.
4. ``waits.py`` adds waits for the direct copies that no pipeline waits for.
5. After the pool is planned, the target's module in ``instructions/`` turns each mark into its
   own instructions.
"""
