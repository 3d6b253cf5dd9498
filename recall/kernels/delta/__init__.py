"""The gated delta rule and KDA: their reference, and their CPU and Triton kernels."""
