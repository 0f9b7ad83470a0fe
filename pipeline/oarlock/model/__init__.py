"""The user's side of spaCy: configs, custom code, saved models, and the device that they run on."""
