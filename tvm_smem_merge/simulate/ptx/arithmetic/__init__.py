"""PTX instructions that compute registers from registers. ``table.py`` lists them all."""
