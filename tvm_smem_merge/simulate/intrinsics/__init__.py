"""What calls do, but for those of ``T.ptx``."""
