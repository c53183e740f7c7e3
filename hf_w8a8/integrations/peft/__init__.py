"""PEFT adapters on INT8 layers."""
