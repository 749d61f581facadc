"""Config and facts in, a Plan or the reasons against it out. Nothing here imports torch."""
