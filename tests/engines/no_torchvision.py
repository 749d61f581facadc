"""Runs inside vLLM's venv, which has no torchvision. Models with a tower import it, though we show them no picture."""

from stand_in_packages import stand_in_for

stand_in_for(["torchvision"], "0.28.0")
