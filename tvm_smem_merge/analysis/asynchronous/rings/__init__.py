"""Proofs by induction about rings of bulk loads whose length is known only at launch."""
