"""The formats that can be written: how each rounds a matrix, stores it and reads it back."""
