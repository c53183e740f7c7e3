"""The gated delta rule, with the short convolution before it and the gated norm after it."""
