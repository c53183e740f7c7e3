"""The main job: quantizing, loading, saving and describing a model."""
