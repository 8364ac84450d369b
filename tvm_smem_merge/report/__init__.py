"""Reports on a plan, as Python objects, text, JSON and an SVG memory map."""
