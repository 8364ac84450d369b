"""Names the ways in which a simulation can fail."""


class SetupError(Exception):
    """A program or file that every simulation needs is missing, or the simulator fails."""


class TraceError(RuntimeError):
    """The machine code faults, or has an instruction that the tracer does not know."""


class WrongOutputError(RuntimeError):
    """The machine code ran, but did not give numpy's result."""
