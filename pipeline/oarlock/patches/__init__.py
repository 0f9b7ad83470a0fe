"""What Oarlock needs of spaCy and Thinc beyond their interface, and corrections to them."""
