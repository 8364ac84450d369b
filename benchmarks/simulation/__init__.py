"""Times kernels with no GPU: traces their machine code, and replays that in Accel-Sim.

figures = measure(JOBS["softmax"], config, Simulator.find("path/to/accel-sim.out"))
"""

from .accel_sim import Simulator
from .errors import SetupError
from .figures import Figures, Job, measure
from .jobs import JOBS

__all__ = ["JOBS", "Figures", "Job", "SetupError", "Simulator", "measure"]
