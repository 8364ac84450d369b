"""Models what accesses to shared and global memory cost: wavefronts and sectors."""
