"""The user's side of spaCy: configs, custom code, saved models, and the BLAS they run on."""
