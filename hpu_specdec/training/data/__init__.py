"""Where samples come from, where they are kept, and how they reach the device."""
