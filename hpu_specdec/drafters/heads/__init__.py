"""What the families of draft heads share."""
