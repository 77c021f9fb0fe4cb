"""Telling people whether a run is learning: intervals, warnings, the report and the model card."""
