"""The parts of scripts/study_methods.py and scripts/study_pipeline.py."""
