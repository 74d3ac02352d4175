"""How a step is run: the frameworks and serving engines, and their presets."""
