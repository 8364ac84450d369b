"""Plans a pool from plain data. Nothing in this package imports TVM."""
