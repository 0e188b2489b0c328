"""The probe and the full check: evidence in, diagnosis out."""
