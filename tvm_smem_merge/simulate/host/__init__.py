"""What happens before a kernel runs: lowering it, and checking its launch."""
