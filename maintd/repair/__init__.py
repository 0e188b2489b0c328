"""The ladder, its rungs, salvage, restore, and the one function that writes a store back."""
