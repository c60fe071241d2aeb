"""What reads a model runner's steps, and changes nothing in them."""
