import os
import sys

# Commands that tests start run Python solutions with this interpreter, whose PyTorch is known to exist.
os.environ.setdefault("NEARLIGHT_PYTHON", sys.executable)
