"""`load_vision_tower`: the image side of a checkpoint, without its language model."""
