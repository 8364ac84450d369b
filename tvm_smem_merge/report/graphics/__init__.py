"""The forms of a report that are drawn: the memory map, and the page that a notebook shows."""
