"""The families of multimodal models: how each cuts up an image, and its vision tower's modules."""
