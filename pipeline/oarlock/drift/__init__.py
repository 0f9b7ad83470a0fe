"""Whether new text differs from what a model was trained and tested on."""
