"""The colours of all figures, from seaborn's colour-blind palette. Importing seaborn would take a second."""

BLUE, ORANGE, GREEN, RED, PURPLE = "#0173b2", "#de8f05", "#029e73", "#d55e00", "#cc78bc"
PALE_BLUE = "#b3d5e8"
# Green and red come late, since the order of cases says nothing about good and bad.
PALETTE = [BLUE, PURPLE, ORANGE, GREEN, RED, "#56b4e9", "#ca9161", "#949494", "#fbafe4", "#b8b000"]
