"""Where other libraries meet quantized layers."""
