"""The implementations that schuss is compared with."""
