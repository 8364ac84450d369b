"""What users are told about a plan: as objects, text, JSON and a map."""
