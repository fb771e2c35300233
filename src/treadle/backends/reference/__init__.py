"""Each op's definition in plain NumPy: the yardstick for the other back ends."""
