"""How a diagnosis is shown: as a value, as plots and as a web page."""
