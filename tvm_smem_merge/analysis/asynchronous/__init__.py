"""Proves where bulk copies and wgmma have finished with their buffers."""
