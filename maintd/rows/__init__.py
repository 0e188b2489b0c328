"""Work on the rows of any application: what belongs together, expiring it, erasing it and putting it back."""
