"""The checks of a checkpoint whose config gives each layer one of our schemes. Formats of that kind share them."""
