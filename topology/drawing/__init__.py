"""A machine for people to look at: on a terminal, as SVG and as DOT."""
