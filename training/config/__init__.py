"""What a run is asked to do and what it costs: method descriptions, settings and estimates. Imports no torch."""
