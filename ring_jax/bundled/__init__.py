"""The data that ships with the package, and the model that the demo trains."""

import pathlib

BUNDLED = pathlib.Path(__file__).parent
DEMO_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
