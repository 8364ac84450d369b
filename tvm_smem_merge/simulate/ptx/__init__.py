"""The instructions of ``T.ptx``, with their meanings from the PTX manual."""
