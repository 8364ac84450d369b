"""The steps that only save bytes. ``../unpadding.py`` does that too, but also serves copies."""
